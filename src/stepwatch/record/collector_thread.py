"""The thread on which all collecting is done.

The script's signal handlers never run there, so nothing that they raise can cut our work short.
"""

import gc
from collections.abc import Callable

from stepwatch.record import faults
from stepwatch.record.native.core import core
from stepwatch.record.native.signals import signals
from stepwatch.record.own_time import give_back
from stepwatch.record.threads import Mailbox, ThreadEvent, start_thread
from stepwatch.system.unpatched import thread, time

Job = Callable[[], None]

# Between flushes, and the longest that one gives way to the script. A kill loses under a second.
_TICK_S, _PATIENCE_NS = 0.8, 150_000_000
_FIRST_GLANCE_S = 0.2  # so that a run of seconds shows how its memory grows
_GLANCE_GROWTH = 1.1  # of the time between glances, at each of them and at each fork
_LAST_JOB_S = 2.0  # by when the signal has ended the process in any case


class CollectorThread:
    """Runs the collector's periodic tick, and the jobs that other threads hand it."""

    def __init__(self, tick: Job, glance: Job, before_dying: Job) -> None:
        """`glance` is a cheap job that comes between the ticks of a young run."""
        self._tick, self._glance, self._before_dying = tick, glance, before_dying
        self._jobs = Mailbox[tuple[Job, ThreadEvent] | None]()
        self._lock = thread.RLock()  # for jobs that are done before there is a thread
        self._thread_id: int | None = None
        self._has_thread = False
        self._glance_s = _TICK_S
        self._due_at = self._tick_at = 0.0

    def start(self, *, hurry: bool = False) -> bool:
        if hurry:
            self.hurry()
        if not self._has_thread:
            self._has_thread = start_thread(self._run, "writing as the run goes on", self.stop)
            if self._has_thread:
                self._delay_death()
        return self._has_thread

    def hurry(self) -> None:
        """Tick at once, and glance as often as in a young run. This does not wait."""
        self._glance_s = _FIRST_GLANCE_S
        if self._has_thread:
            self._jobs.put((self._tick_now, ThreadEvent()))

    def slow_down(self) -> None:
        self._glance_s = min(_TICK_S, self._glance_s * _GLANCE_GROWTH)

    def stop(self) -> None:
        signals.allow_death()
        self._has_thread = False
        self._jobs.put(None)

    @property
    def is_current(self) -> bool:
        return thread.get_ident() == self._thread_id

    def do(self, job: Job, timeout_s: float) -> bool:
        """Have a job done, and return whether it was in time. Ctrl-C is raised only after it."""
        if not self._has_thread or self.is_current:
            self._do_now(job)
            return True
        done, deadline, interruption = ThreadEvent(), time.monotonic() + timeout_s, None
        self._jobs.put((job, done))
        core.be_patient(0)
        while not done.is_set and time.monotonic() < deadline:
            try:
                done.wait(deadline - time.monotonic())
            except BaseException as error:
                interruption = error
        if interruption:
            raise interruption
        return done.is_set

    def _delay_death(self) -> None:
        """Have a fatal signal wait until the last records are written."""

        def wait() -> None:
            if core.idle(signals.wait_for_death, (turn, core.own_threads)):
                self.do(self._before_dying, _LAST_JOB_S)
                signals.die_if_due()

        turn = signals.delay_death()
        if turn and not start_thread(wait, "saving at a signal", signals.allow_death):
            signals.allow_death()

    def _do_now(self, job: Job) -> None:
        count = gc.get_count()[0]
        with self._lock, faults.contained("recording"):
            job()
        give_back(count, is_background=True)

    def _tick_now(self) -> None:
        self._due_at = self._tick_at = time.monotonic()

    def _run(self) -> None:
        self._thread_id = thread.get_ident()
        self._tick_now()
        while True:
            if self._jobs.wait(self._due_at - time.monotonic()):
                if not (item := self._jobs.get()):
                    return
                self._do_now(item[0])
                item[1].set()
            if self._has_thread and (now := time.monotonic()) >= self._due_at:
                self.slow_down()
                is_tick = now >= self._tick_at
                tick_at = self._tick_at = now + _TICK_S if is_tick else self._tick_at
                due_at = now + self._glance_s
                self._due_at = tick_at if due_at > tick_at - self._glance_s / 2 else due_at
                core.be_patient(0 if self._jobs else _PATIENCE_NS)
                self._do_now(self._tick if is_tick else self._glance)
                core.be_patient(0)
                core.collect_soon()
