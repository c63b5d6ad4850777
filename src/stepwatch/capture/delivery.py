"""Saves closed windows into the run folder on a background thread, and calls `on_trace_ready`."""

import contextlib
import os
import shutil
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepwatch.capture.journal import WindowJournal
from stepwatch.capture.triggers import Answer
from stepwatch.record import identity
from stepwatch.record.sampling.code_facts import package_of_file
from stepwatch.record.threads import Mailbox, ThreadEvent, sleep, start_thread
from stepwatch.store import records
from stepwatch.store.folder import summary_of, window_file
from stepwatch.store.requests import RawWindow
from stepwatch.system.helper_processes import HelperProcess
from stepwatch.system.unpatched import time

# By name, since it runs in a helper process and training never imports it.
_SAVE_WINDOW = "stepwatch.loading.raw_windows:save_window"
_IDLE_S = 30.0  # after which the helper process is ended
_GIVE_WAY_S = 1.0  # the longest that saving waits for the next window to close
_POLL_S = 0.02  # so that those waits add little to a window's delay
_LEAST_BACKLOG = 32  # unsaved windows, beyond which endless ones are skipped to spare the disk


@dataclass(frozen=True)
class ClosedWindow:
    """A window that has ended, and whose trace is still in a temporary folder."""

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


@dataclass(frozen=True)
class SavedWindow:
    """A window whose trace is in the run folder."""

    path: Path
    closed: ClosedWindow
    rank: int
    operators: list[Any]  # rows of a report, which are only passed on here


Handler = Callable[[SavedWindow], object]


class WindowDelivery:
    """The queue of one recording's closed windows, with the thread that works through it."""

    def __init__(
        self, folder: Path, token: str, keep: int, handler: Handler | None, journal: WindowJournal
    ) -> None:
        self._folder, self._token, self._keep = folder, token, keep
        self._handler, self._journal = handler, journal
        self._queue = Mailbox[ClosedWindow | ThreadEvent]()
        self._has_thread, self._has_died = False, ThreadEvent()
        self._submitted = self._delivered = self.saved = 0
        self._helper = HelperProcess[RawWindow, tuple[list[Any], list[Any]] | None](_SAVE_WINDOW)
        self._replaceable = deque[Path]()
        self.is_recording = False
        self.kept: list[Path] = []
        self.operators: list[Any] = []  # of all windows, kept or not

    @property
    def is_behind(self) -> bool:
        return self._submitted - self._delivered >= max(self._keep, _LEAST_BACKLOG)

    def submit(self, closed: ClosedWindow) -> None:
        self._journal.add(
            records.WindowRecord("closed", closed.trigger, closed.since_ns, closed.until_ns)
        )
        self._submitted += 1
        if not self._has_thread:
            self._has_thread = start_thread(self._run, "saving windows", self._has_died.set)
        if self._has_thread and not self._has_died.is_set:
            self._queue.put(closed)
        else:
            self._deliver(closed)

    def finish(self) -> None:
        """Wait until every window is saved and every handler has returned."""
        self.is_recording = False
        if self._has_thread:
            self._has_thread = False
            self._queue.put(done := ThreadEvent())
            while not (done.wait(_POLL_S) or self._has_died.is_set):
                pass
        self._helper.close()

    def _run(self) -> None:
        while True:
            if not self._queue.wait(_IDLE_S):
                self._helper.close()
            if isinstance(item := self._queue.get(), ThreadEvent):
                item.set()
                return
            # The helper would take a core from the next window, and skew it.
            deadline = time.monotonic() + _GIVE_WAY_S
            while self.is_recording and not self._queue and time.monotonic() < deadline:
                sleep(_POLL_S)
            self._deliver(item)

    def _deliver(self, closed: ClosedWindow) -> None:
        try:
            path = self._save(closed) if closed.raw else None
        except Exception as error:
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            self._journal.warn(f"a window could not be saved: {cause}.")
            self._journal.missed(closed.trigger, 1, None)
            for answer in closed.answers:
                answer(False, cause)
        else:
            for answer in closed.answers:
                answer(bool(path), path.name if path else "it held no trace to save")
            if not closed.raw:
                self._record(closed, "")
            elif not path and not (closed.is_endless and closed.trigger == "schedule"):
                self._journal.missed(closed.trigger, 1, None)
                self._journal.note("A window was not captured, since no operator ran in it.")
        finally:
            if closed.raw:
                shutil.rmtree(os.path.dirname(closed.raw), ignore_errors=True)
            self._delivered += 1

    def _save(self, closed: ClosedWindow) -> Path | None:
        assert closed.raw
        rank, world_size = identity.rank_and_world_size() or (0, 1)
        path = window_file(self._folder, rank, self._token, self.saved + 1)
        raw = RawWindow(
            closed.raw,
            str(path),
            closed.unfinished_step,
            bool(closed.steps),
            rank,
            world_size,
            self.operators,
        )
        if (tables := self._helper.call(raw)) is None:
            return None  # only what followed the last step
        self.saved += 1
        self._record(closed, path.name)
        self.kept.append(path)
        operators, self.operators = tables
        if self._handler:
            self._call(self._handler, SavedWindow(path, closed, rank, operators))
        if closed.is_endless:
            self._replace_oldest(path)
        return path

    def _record(self, closed: ClosedWindow, file_name: str) -> None:
        self._journal.add(
            records.WindowRecord(
                "saved",
                closed.trigger,
                closed.since_ns,
                closed.until_ns,
                first_step=closed.steps.start,
                steps=len(closed.steps),
                stall_ns=closed.until_ns - closed.recorded_ns[1],
                file_name=file_name,
                recorded_ns=closed.recorded_ns,
            )
        )

    def _call(self, handler: Handler, window: SavedWindow) -> None:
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
