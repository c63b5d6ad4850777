"""Reading the frames of threads that run meanwhile, and finding their code afterwards."""

import contextlib
import ctypes
import functools
import gc
import hashlib
import itertools
import signal
import sys
import threading
import time
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwatch.analysis.stacks import StackTree
from stepwatch.record.native import _stacks
from stepwatch.record.sampling import stack_sources
from stepwatch.record.sampling.frame_layouts import known_layout
from stepwatch.record.sampling.sampler import StackSampler
from stepwatch.store.samples import State


@contextlib.contextmanager
def sampling(hz=1000):
    """Gives a list that then holds each sample with the names of its frames in this file."""
    notes, found = [], []
    sampler = StackSampler(notes.append)
    sampler.start(hz)
    while not sampler.take():  # on a busy machine, its thread may be slow to start
        time.sleep(0.01)
    try:
        yield found
    finally:
        sampler.stop()
    samples = sampler.take()
    assert not any("GIL" in note for note in notes)
    tree = StackTree([sampler.table.since((0, 0, 0))[0]])
    for sample in samples:
        frames = [x for x in tree.stack(sample.stack).frames if x.function.file == __file__]
        found.append((sample, tuple(x.function.name for x in frames)))


def repeat_for(seconds, *functions):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        for function in functions * 20:
            function()


def leaf(value):
    return value + 1


def numbers():
    for value in range(10):
        yield leaf(value)


def with_generator():
    return sum(numbers())


class Built:
    def __init__(self):
        self.value = leaf(1)


def with_objects():
    for _ in range(5):
        Built()


def with_closure():
    def inner(value):
        return leaf(value)

    return list(map(inner, range(10)))


CALLS = {
    *(("repeat_for", x) for x in ("with_generator", "with_objects", "with_closure")),
    *itertools.pairwise(("with_generator", "numbers", "leaf")),
    *itertools.pairwise(("with_objects", "__init__", "leaf")),
    *itertools.pairwise(("with_closure", "inner", "leaf")),
}


def test_calls_of_a_microsecond_are_seen_under_the_loop_that_makes_them():
    with sampling() as found:
        repeat_for(0.6, with_generator, with_objects, with_closure)
    chains = [names[names.index("repeat_for") :] for _, names in found if "repeat_for" in names]
    pairs = Counter(pair for names in chains for pair in itertools.pairwise(names))
    assert pairs.keys() >= CALLS - {("__init__", "leaf"), ("inner", "leaf"), ("numbers", "leaf")}
    # Frames that change in the microsecond that a copy takes can be mixed.
    assert sum(pairs[each] for each in CALLS) > 0.8 * pairs.total()
    roots = {names[0] for _, names in found if names}
    assert roots == {sys._getframe().f_code.co_name}


def keep_the_gil():
    return sum(range(10_000_000))


def test_a_call_that_keeps_the_gil_is_sampled_while_it_lasts():
    with sampling() as found:
        time.sleep(0.1)
        keep_the_gil()
    states = Counter(x.state for x, names in found if names[-1:] == ("keep_the_gil",))
    assert states.most_common(1)[0][0] == State.RUNNING | State.GIL_HELD and states.total() > 10
    assert sum(x.weight_ns for x, names in found if names and x.state == State.BLOCKED) > 5e7


def test_threads_that_start_do_not_make_the_sampler_wait_for_the_gil():
    with sampling() as found:
        for _ in range(3):
            threading.Thread(target=time.sleep, args=(0.3,)).start()
            keep_the_gil()
    assert sum(names[-1:] == ("keep_the_gil",) for _, names in found) > 30


def test_a_thread_that_computes_without_the_gil_is_told_from_the_one_that_has_it():
    def digest():
        may_begin.wait()
        hashlib.pbkdf2_hmac("sha256", b"", b"", 1_500_000)

    may_begin = threading.Event()
    (thread := threading.Thread(target=digest)).start()  # first, for Python 3.10 to know its id
    with sampling() as found:
        may_begin.set()
        while thread.is_alive():
            with_objects()
    states = Counter(x.state for x, names in found if names == ("digest",))
    assert states[State.RUNNING] > 10 * (1 + states[State.RUNNING | State.GIL_HELD])


def nest(depth):
    return nest(depth - 1) if depth else time.sleep(0.3)


def test_a_deep_stack_keeps_its_innermost_frames():
    with sampling() as found:
        nest(600)
    assert ("nest",) * 200 in {names for _, names in found}


def test_no_time_is_lost_when_nobody_takes_the_samples():
    def hold(depth):
        return hold(depth - 1) if depth else repeat_for(0.8, with_objects)

    started = time.monotonic_ns()
    with sampling() as found:
        hold(190)  # 3 kB a sample
        spent_ns = time.monotonic_ns() - started
    own = [x for x, names in found if names]
    assert len(own) < 500 and sum(x.weight_ns for x in own) > 0.8 * spent_ns


def test_threads_and_code_may_end_while_they_are_read():
    def generated():
        names = {"with_closure": with_closure}
        exec("def made(n): return made(n - 1) if n else with_closure()", names)
        for _ in range(30):
            names["made"](150)

    sampler, kept = StackSampler(print), []
    sampler.start(1000)
    try:
        for _ in range(60):
            threads = [threading.Thread(target=generated) for _ in range(4)]
            [each.start() for each in threads], [each.join() for each in threads]
            gc.collect(1)
            kept += sampler.take()
    finally:
        sampler.stop()
    tree = StackTree([sampler.table.since((0, 0, 0))[0]])
    assert "generated" in {x.function.name for each in kept for x in tree.stack(each.stack).frames}


def test_no_system_call_is_interrupted_and_no_signal_or_timer_is_taken():
    def settings():
        timers = (signal.ITIMER_PROF, signal.ITIMER_VIRTUAL)
        with open("/proc/thread-self/status") as file:
            masks = [line for line in file if line.startswith(("SigCgt", "SigIgn", "SigBlk"))]
        return [*map(signal.getitimer, timers), *masks, sys.getswitchinterval()]

    threading.Thread(target=int).start()  # the C library takes signals for its first thread
    before, poll = settings(), ctypes.CDLL(None).poll
    with sampling() as found:
        results = {(repeat_for(0.002, with_objects), poll(None, 0, 2))[1] for _ in range(60)}
        assert settings() == before
    assert results == {0} and found


@given(st.integers(0, 2**64 - 1), st.integers(-64, 64))
def test_an_address_that_holds_no_live_object_gives_nothing(anywhere, shift):
    for address in {anywhere, id(leaf) + shift, id(globals()) + shift} - {id(leaf), id(globals())}:
        if address % 16 or address == anywhere:  # or a neighbour may be there
            assert _stacks.code_of(address, id(leaf.__code__)) is None
            assert _stacks.code_under(address, id(leaf.__code__)) is None
            assert _stacks.globals_at(address) is None


def test_a_freed_function_is_not_touched():
    functions = [lambda: None for _ in range(100)]
    addresses, code = [id(each) for each in functions], functions[0].__code__
    assert {_stacks.code_of(each, id(code)) for each in addresses} == {code}
    assert _stacks.code_of(addresses[0], id(leaf.__code__)) is None
    del functions
    assert {_stacks.code_of(each, id(code)) for each in addresses} == {None}


class Holder:
    transforms = (functools.partial(lambda: None),)

    @staticmethod
    @functools.cache
    def cached():
        return lambda: None

    @property
    def value(self):
        return 1


def test_code_is_found_from_its_globals_without_its_function():
    functions = (Holder.transforms[0].func, Holder.cached(), Holder.value.fget, leaf)
    for code in (each.__code__ for each in functions):
        assert _stacks.code_under(id(globals()), id(code)) is code
    assert _stacks.code_under(id(globals()), id(compile("", "", "exec"))) is None


class MallocTotals(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ("a", "b", "c", "d", "mapped", "e", "f", "in_use", "g", "h")
    ]


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="only glibc tells")
def test_the_sampler_leaves_the_gaps_in_the_heap_to_the_scripts_tensors():
    """Two megabytes there made a step of 10 ms up to 3% slower, through page faults."""
    totals = ctypes.CFUNCTYPE(MallocTotals)(("mallinfo2", ctypes.CDLL(None)))
    gc.collect()
    before, source, after = totals(), stack_sources.best_source(), totals()
    assert isinstance(source, stack_sources.MemorySource)
    assert (after.mapped + after.in_use) - (before.mapped + before.in_use) < 200_000


@pytest.mark.parametrize("field", ["thread_id", "previous", "code", "instruction"])
def test_a_layout_that_is_wrong_for_this_build_is_not_used(monkeypatch, field):
    layout = known_layout()
    assert isinstance(stack_sources.best_source(), stack_sources.MemorySource)
    wrong = layout._replace(**{field: getattr(layout, field) + 8})
    monkeypatch.setattr(stack_sources, "known_layout", lambda: wrong)
    assert isinstance(stack_sources.best_source(), stack_sources.GilSource)
