"""Takes saved windows off the training thread: has each digested, and hands it to the handler."""

from __future__ import annotations

import contextlib
import os
import shutil
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from stepwatch.record import identity
from stepwatch.record.code_facts import package_of_file
from stepwatch.record.threads import Flag, Mailbox, sleep, start_thread
from stepwatch.record.unpatched import time
from stepwatch.store import records
from stepwatch.store.folder import summary_of, window_file
from stepwatch.windows.journal import Journal
from stepwatch.windows.plans import Answer

if TYPE_CHECKING:
    from stepwatch._parallel import Worker
    from stepwatch.analysis.traces.report import Operator
    from stepwatch.windows.digest import Job
    from stepwatch.windows.window import Window

Handler = Callable[["Window"], object]

_IDLE_S = 30.0  # after which the helper process is ended
_GIVE_WAY_S, _POLL_S = 1.0, 0.02
_LEAST_BACKLOG = 32


@dataclass(frozen=True)
class Taken:
    trigger: records.Trigger
    steps: range
    unfinished_step: int | None  # whose mark is taken out of the trace
    since_ns: int
    until_ns: int
    recorded_ns: tuple[int, int]
    raw: str | None  # Kineto's file, alone in a local folder. None under NVTX
    is_endless: bool
    answers: list[Answer]
    label: str  # for the handler


class Delivery:
    def __init__(
        self, folder: Path, token: str, keep: int, handler: Handler | None, journal: Journal
    ) -> None:
        self._folder, self._token, self._keep = folder, token, keep
        self._handler, self._journal = handler, journal
        self._queue = Mailbox[Taken | Flag]()
        self._has_thread, self._has_died = False, Flag()
        self._submitted = self._delivered = self.saved = 0
        self._worker: Worker[Job, list[Operator] | None] | None = None
        self._replaceable = deque[Path]()
        self.is_recording = False
        self.kept: list[Path] = []
        self.operators: list[Operator] = []  # of all windows, kept or not

    @property
    def is_behind(self) -> bool:
        return self._submitted - self._delivered >= max(self._keep, _LEAST_BACKLOG)

    def submit(self, taken: Taken) -> None:
        self._journal.add(records.Window("closed", taken.trigger, taken.since_ns, taken.until_ns))
        self._submitted += 1
        if not self._has_thread:
            self._has_thread = start_thread(self._run, "saving windows", self._has_died.set)
        if self._has_thread and not self._has_died.is_set:
            self._queue.put(taken)
        else:
            self._deliver(taken)

    def finish(self) -> None:
        """Wait until every handler has returned."""
        self.is_recording = False
        if self._has_thread:
            self._has_thread = False
            self._queue.put(done := Flag())
            while not (done.wait(_POLL_S) or self._has_died.is_set):
                pass
        self._end_worker()

    def _run(self) -> None:
        while True:
            if not self._queue.wait(_IDLE_S):
                self._end_worker()
            if isinstance(item := self._queue.get(), Flag):
                item.set()
                return
            # The helper would take a core from the next window, and skew it.
            deadline = time.monotonic() + _GIVE_WAY_S
            while self.is_recording and not self._queue and time.monotonic() < deadline:
                sleep(_POLL_S)
            self._deliver(item)

    def _end_worker(self) -> None:
        if self._worker:
            self._worker.close()

    def _deliver(self, taken: Taken) -> None:
        try:
            path = self._digest(taken) if taken.raw else None
        except Exception as error:
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            self._journal.warn(f"a window could not be saved: {cause}.")
            self._journal.missed(taken.trigger, 1, None)
            for answer in taken.answers:
                answer(False, cause)
        else:
            for answer in taken.answers:
                answer(bool(path), path.name if path else "it held no trace to save")
            if not taken.raw:
                self._record(taken, "")
            elif not path and not (taken.is_endless and taken.trigger == "schedule"):
                self._journal.missed(taken.trigger, 1, None)
                self._journal.note("A window was not captured, since no operator ran in it.")
        finally:
            if taken.raw:
                shutil.rmtree(os.path.dirname(taken.raw), ignore_errors=True)
            self._delivered += 1

    def _digest(self, taken: Taken) -> Path | None:
        from stepwatch._parallel import Worker
        from stepwatch.analysis.traces.sums import total_operators
        from stepwatch.windows.digest import Job, digest
        from stepwatch.windows.window import Window

        assert taken.raw
        rank, world_size = identity.rank_and_world_size() or (0, 1)
        path = window_file(self._folder, rank, self._token, self.saved + 1)
        self._worker = self._worker or Worker(digest)
        job = Job(taken.raw, str(path), taken.unfinished_step, bool(taken.steps), rank, world_size)
        if (operators := self._worker.call(job)) is None:
            return None  # only what followed the last step
        self.saved += 1
        self._record(taken, path.name)
        self.kept.append(path)
        self.operators = total_operators([*self.operators, *operators])
        if self._handler:
            self._call(self._handler, Window(path, taken, rank, operators))
        if taken.is_endless:
            self._replace_oldest(path)
        return path

    def _record(self, taken: Taken, file_name: str) -> None:
        self._journal.add(
            records.Window(
                "saved",
                taken.trigger,
                taken.since_ns,
                taken.until_ns,
                first_step=taken.steps.start,
                steps=len(taken.steps),
                stall_ns=taken.until_ns - taken.recorded_ns[1],
                file_name=file_name,
                recorded_ns=taken.recorded_ns,
            )
        )

    def _call(self, handler: Handler, window: Window) -> None:
        try:
            handler(window)
        except BaseException as error:  # sys.exit() would end this thread
            own = [
                f" at {frame.f_code.co_filename}:{line}"
                for frame, line in traceback.walk_tb(error.__traceback__)
                if not package_of_file(frame.f_code.co_filename, frame.f_globals)
            ]
            place = "".join(own[-1:])
            self._journal.warn(
                f"on_trace_ready raised {type(error).__name__}: {error}{place}. Training goes on."
            )

    def _replace_oldest(self, newest: Path) -> None:
        self._replaceable.append(newest)
        if len(self._replaceable) > self._keep:
            self.kept.remove(oldest := self._replaceable.popleft())
            with contextlib.suppress(OSError):
                summary_of(oldest).unlink()
                oldest.unlink()
