"""The collector's work waits for a backward pass, in which the script leaves the GIL alone."""

import threading

import pytest

from stepwatch.record.core import core
from stepwatch.record.events import Event

FOREVER_S = 30


@pytest.fixture(autouse=True)
def recording(clock):
    core.start()
    yield
    core.stop()


def backward(clock, ms):
    clock.tick(1), core.mark(Event.BACKWARD)
    clock.tick(ms), core.mark(Event.BACKWARD + 1)


def worker(patience_s=FOREVER_S):
    """A thread that has had ample time to get past `make_way`, if it is going to."""

    def work():
        core.be_patient(round(patience_s * 1e9))
        core.make_way()

    thread = threading.Thread(target=work)
    thread.start(), thread.join(0.3)
    return thread


def hurry():
    core.be_patient(0)


def ends(thread):
    thread.join(FOREVER_S / 2)
    return not thread.is_alive()


@pytest.mark.parametrize("wake", [lambda: core.mark(Event.BACKWARD), hurry])
def test_work_waits_for_the_next_backward_pass_unless_someone_waits_for_it(clock, wake):
    backward(clock, 5)
    thread = worker()
    core.mark(Event.FETCH)
    assert thread.is_alive()
    clock.tick(1), wake()
    assert ends(thread)


def test_work_goes_on_during_a_pass_but_not_at_its_end(clock):
    backward(clock, 5)
    clock.tick(1), core.mark(Event.BACKWARD), clock.tick(2)
    assert ends(worker())
    clock.tick(2.9)
    thread = worker()
    assert thread.is_alive()
    hurry()
    assert ends(thread)


@pytest.mark.parametrize(
    ("backward_ms", "since_ms", "patience_s"),
    [(0.1, 0, FOREVER_S), (5, 60_000, FOREVER_S), (5, 0, 0.05)],
    ids=["short passes", "no pass for long", "out of patience"],
)
def test_work_is_not_held_up_for_a_pass_that_would_not_help(
    clock, backward_ms, since_ms, patience_s
):
    backward(clock, backward_ms)
    clock.tick(since_ms)
    assert ends(worker(patience_s))
