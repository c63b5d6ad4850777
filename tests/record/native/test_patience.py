"""The collector's work makes way for a thread that waits for the GIL."""

import contextlib
import sys
import threading
import time

import pytest

from stepwatch.record.native import _core as core
from stepwatch.record.native.events import Event

pytestmark = pytest.mark.slow

MINUTE_NS = 60 * 10**9


@pytest.fixture(autouse=True)
def fresh():
    usual_s = sys.getswitchinterval()
    core.start(), sys.setswitchinterval(60)  # so that the GIL passes only when it is offered
    yield
    core.be_patient(0), core.stop(), sys.setswitchinterval(usual_s)


@contextlib.contextmanager
def script(work):
    is_on = True

    def run():
        while is_on:
            work()

    (thread := threading.Thread(target=run)).start()
    try:
        yield
    finally:
        is_on = False
        thread.join()


def nap():
    time.sleep(0.0001)


def piece():
    """It keeps the GIL for long enough that the script waits for it."""
    end = time.monotonic() + 0.01
    while time.monotonic() < end:
        pass
    return core.make_way()


def test_only_a_patient_thread_pauses():
    with script(nap):
        assert not any(piece() for _ in range(5))
        core.be_patient(MINUTE_NS // 10)
        assert any(piece() for _ in range(50))


def test_it_gives_up_where_the_script_always_wants_the_gil():
    with script(nap):
        for _ in range(20):  # on a busy machine, the script may not have got as far as waiting
            core.be_patient(MINUTE_NS // 30)
            for _ in range(18):
                piece()
            core.be_patient(MINUTE_NS // 30)
            if not any(piece() for _ in range(5)):
                return
        pytest.fail("it still pauses")


def test_work_waits_for_a_long_backward_pass():
    is_inside, seen = False, []

    def run_backward():
        nonlocal is_inside
        is_inside = True
        time.sleep(0.05)
        is_inside = False

    backward = core.Probe(run_backward, Event.BACKWARD)
    with script(lambda: ([nap() for _ in range(1000)], backward())):
        core.be_patient(MINUTE_NS)
        core.Probe(time.sleep, Event.BACKWARD)(0.01)  # which shows that they are long
        for _ in range(10):
            while is_inside:
                nap()
            if piece():
                seen.append(is_inside)
    assert sum(seen) > len(seen) * 0.6  # by chance it would be a quarter


def test_work_goes_on_once_backward_passes_have_stopped():
    with script(nap):
        core.be_patient(MINUTE_NS // 10)
        core.Probe(time.sleep, Event.BACKWARD)(0.01)
        assert any(piece() for _ in range(50))  # it has waited for one in vain
        core.be_patient(MINUTE_NS)
        (alarm := threading.Timer(18, int)).start()  # another such wait would take 20 seconds
        assert any(piece() for _ in range(50)) and alarm.is_alive()
        alarm.cancel()


def test_a_pause_ends_once_someone_waits_for_the_work():
    with script(lambda: (time.sleep(0.001), core.be_patient(0))):
        for _ in range(5):  # a pause would otherwise last for hours
            core.be_patient(10_000 * MINUTE_NS)
            piece()
        time.sleep(0.1)
        assert not piece()
