"""The thread on which all collecting is done.

The script's signal handlers never run there, so nothing that they raise can cut our work short.
"""

import _thread
import queue
import threading
from collections.abc import Callable
from time import monotonic

from stepwatch.record import faults
from stepwatch.record.signals import signals
from stepwatch.record.threads import start_thread

Job = Callable[[], None]

_TICK_S = 0.75  # with time to write, a kill loses under a second
_SIGNAL_POLL_S = 0.25
_FIRST_TICK_S = 0.2  # so that a run of seconds shows how its memory grows


class Background:
    def __init__(self, tick: Job, before_dying: Job) -> None:
        self._tick, self._before_dying = tick, before_dying
        self._jobs: queue.SimpleQueue[tuple[Job, threading.Event] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()  # for jobs that are done before there is a thread
        self._thread_id: int | None = None
        self._has_thread = False
        self._tick_s = _TICK_S

    def start(self, *, hurry: bool = False) -> bool:
        if hurry:
            self._tick_s = _FIRST_TICK_S
        if not self._has_thread:
            self._has_thread = start_thread(self._run, "writing as the run goes on", self.stop)
            signals.delay_death(self._has_thread)
        return self._has_thread

    def stop(self) -> None:
        signals.delay_death(False)
        self._has_thread = False
        self._jobs.put(None)

    @property
    def is_current(self) -> bool:
        return _thread.get_ident() == self._thread_id

    def do(self, job: Job, timeout_s: float) -> bool:
        """Return whether the job was done in time. Ctrl-C and the like are raised after it."""
        if not self._has_thread or self.is_current:
            self._do_now(job)
            return True
        done, deadline, interruption = threading.Event(), monotonic() + timeout_s, None
        self._jobs.put((job, done))
        while not done.is_set() and monotonic() < deadline:
            try:
                done.wait(deadline - monotonic())
            except BaseException as error:
                interruption = error
        if interruption:
            raise interruption
        return done.is_set()

    def _do_now(self, job: Job) -> None:
        with self._lock, faults.contained("recording"):
            job()

    def _run(self) -> None:
        self._thread_id = _thread.get_ident()
        ticked = -_TICK_S
        while True:
            if signals.is_dying():
                self._do_now(self._before_dying)
                signals.die_if_due()
            if monotonic() >= ticked + self._tick_s:
                ticked, self._tick_s = monotonic(), min(_TICK_S, self._tick_s * 1.1)
                self._do_now(self._tick)
            until_tick_s = max(0, ticked + self._tick_s - monotonic())
            try:
                item = self._jobs.get(timeout=min(_SIGNAL_POLL_S, until_tick_s))
            except queue.Empty:
                continue
            if not item:
                return
            self._do_now(item[0])
            item[1].set()
