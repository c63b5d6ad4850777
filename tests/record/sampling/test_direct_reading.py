"""The main thread is read without the kernel's checks, and so only while its memory is there."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="frames lie on the heap")

SAMPLING = """
import _thread, os, sys, threading, time
from stepwatch.record.native import _stacks
from stepwatch.record.sampling import stack_sources
from stepwatch.record.native.core import core
from stepwatch.record.sampling.frame_layouts import known_layout

def can_read_directly():
    return _stacks.Sampler(known_layout(), core.tags).read_directly()

def sample():
    source = stack_sources.best_source()
    source.set_period(20_000)
    _thread.start_new_thread(source.run, (source.next_turn(),))
    return source

def dive(depth):
    return sum(map(dive, [depth - 1])) if depth else 0

def dive_for(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        dive(300)
"""


def output_of(script):
    command = [sys.executable, "-c", SAMPLING + script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.process
def test_only_the_first_thread_is_read_directly():
    script = """
print(stack_sources._is_under_the_program(), can_read_directly())
threading.Thread(target=lambda: print(can_read_directly())).start()
"""
    assert output_of(script) == ["True", "True", "False"]


@pytest.mark.process
def test_python_may_end_and_fork_while_deep_stacks_are_read():
    script = """
source = sample()
dive_for(0.3)
with source.take() as batch:
    print(max(len(each[3]) for each in batch.samples) // 16, flush=True)
for _ in range(20):
    if not os.fork():
        sample()
        dive_for(0.01)
        sys.exit()
    assert os.wait()[1] == 0
"""
    assert output_of(script) == ["200"]


@pytest.mark.process
def test_sampling_may_begin_in_a_greenlet_that_ends():
    pytest.importorskip("greenlet")
    script = """
from greenlet import greenlet
print(greenlet(stack_sources._is_under_the_program).switch())
source = greenlet(sample).switch()
for _ in range(300):
    greenlet(dive_for).switch(0.001)
with source.take() as batch:
    print(bool(batch.samples))
"""
    assert output_of(script) == ["False", "True"]
