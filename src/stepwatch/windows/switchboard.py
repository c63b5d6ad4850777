"""Connects the core's count of steps to each recording's windows.

Every process of a run loads this, so the rest is loaded only when a window is wanted.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from stepwatch.record import faults, identity
from stepwatch.record.core import core
from stepwatch.record.counting import counts, install_rules
from stepwatch.record.recording import Recording
from stepwatch.record.unpatched import thread
from stepwatch.windows.inbox import Inbox
from stepwatch.windows.journal import Journal
from stepwatch.windows.plans import Chosen, Scheduled

if TYPE_CHECKING:
    from types import ModuleType

    from stepwatch.attach.kineto import Kineto
    from stepwatch.attach.patches import Patches
    from stepwatch.windows.controller import Controller
    from stepwatch.windows.delivery import Delivery, Handler


class Line:
    """One recording's windows."""

    def __init__(
        self,
        board: Switchboard,
        recording: Recording,
        scheduled: Scheduled | None,
        handler: Handler | None,
    ) -> None:
        self._board, self._recording, self._handler = board, recording, handler
        settings = self._settings = recording.settings.windows
        self._scheduled = scheduled or Scheduled.stored_in(settings)
        self._origin, self._final_step = counts(), 0
        self._token = os.urandom(3).hex()
        self._journal = Journal(recording.inbox.append)
        self._inbox = Inbox(recording.launch_file.parent, self._token, self.request)
        self._lock = thread.RLock()
        self.is_wanted = bool(
            self._scheduled.function or settings.operators or settings.capture_on_slowdown
        )
        self.is_over = self.has_failed = False
        self.controller: Controller | None = None
        self.delivery: Delivery | None = None
        recording.on_tick = self._tick

    @property
    def step(self) -> int:
        return self._final_step if self.is_over else counts().steps_since(self._origin)

    def request(self, chosen: Chosen) -> None:
        if self.has_failed or self.is_over:
            for answer in chosen.answers:
                answer(False, "windows are switched off in that process")
            return
        self.started().waiting.append(chosen)
        self._board.set_alarm()

    def started(self) -> Controller:
        with self._lock:
            if not self.controller:
                from stepwatch.attach.module_paths import ModulePaths, annotate_window
                from stepwatch.windows.controller import Controller
                from stepwatch.windows.delivery import Delivery
                from stepwatch.windows.taker import Taker

                settings, folder = self._settings, self._recording.launch_file.parent
                self.delivery = Delivery(
                    folder, self._token, settings.keep_windows, self._handler, self._journal
                )
                annotate = functools.partial(annotate_window, settings.emit_nvtx, ModulePaths())
                taker = Taker(settings, self._board.kineto, self._journal, self.delivery, annotate)
                self.controller = Controller(taker, self._scheduled, counts, self._origin)
            return self.controller

    def attempt(self, work: Callable[[Controller], None]) -> None:
        if self.has_failed or not (self.is_wanted or self.controller):
            return
        try:
            work(self.started())
        except Exception as error:
            self.has_failed = True
            faults.report("taking windows", error)
            if self.controller:
                with faults.contained("taking windows"):
                    self.controller.abort()

    def finish(self) -> None:
        self._final_step, self.is_over = self.step, True
        has_trained = self._final_step or counts().backwards > self._origin.backwards
        if self.controller or (self.is_wanted and (has_trained or not self._recording.inherited)):
            self.attempt(lambda controller: controller.finish())
        elif self._handler:
            self._journal.note(
                "on_trace_ready was not called, since no window was asked for. Give a schedule."
            )
        if self.delivery:
            self.delivery.finish()

    def _tick(self) -> None:
        self._recording.in_folder("reading requests", self._poll)
        if self.controller and not self.is_over and self.controller.taker.is_overdue:
            core.call_soon()

    def _poll(self) -> None:
        if not self.is_over and (step := self.step):
            self._inbox.poll(step)


class Switchboard:
    def __init__(self) -> None:
        self._lines: dict[Recording, Line] = {}
        self._kineto: Kineto | None = None
        self._is_ringing = False
        self._lock = thread.RLock()
        install_rules()
        core.set_hook("on_step", self._on_step)
        core.set_hook("soon", self._on_overdue)

    @property
    def kineto(self) -> Kineto:
        with self._lock:
            if not self._kineto:
                from stepwatch.attach.kineto import Kineto

                self._kineto = Kineto()
            return self._kineto

    @property
    def is_in_use(self) -> bool:
        return bool(self._kineto and self._kineto.user)

    def watch_torch(self, patches: Patches, torch: ModuleType) -> None:
        self.kineto.watch(patches, torch)

    def add(
        self,
        recording: Recording,
        scheduled: Scheduled | None = None,
        handler: Handler | None = None,
    ) -> Line:
        line = self._lines[recording] = Line(self, recording, scheduled, handler)
        if not recording.inherited and line.is_wanted:
            if "torch" not in sys.modules and recording.settings.windows.operators == "block":
                # The block may well do so, and no hook would tell us in time.
                with faults.contained("taking windows"):
                    __import__("torch")
            self._ring(lambda controller: controller.on_edge(), [line])
        return line

    def finish(self, recordings: list[Recording]) -> None:
        self._is_ringing = True
        try:
            for recording in recordings:
                if line := self._lines.pop(recording, None):
                    line.finish()
        finally:
            self._is_ringing = False
            self.set_alarm()

    def close(self) -> None:
        core.set_alarm(None)
        core.set_hook("on_step", None)
        core.set_hook("soon", None)

    def before_fork(self) -> None:
        if self._kineto:
            self._kineto.before_fork()

    def restart_after_fork(self) -> None:
        lines, self._lines, self._lock = self._lines, {}, thread.RLock()
        self._is_ringing = False
        core.set_alarm(None)
        for line in lines.values():
            line.is_over = True
            if line.controller:
                line.controller.forget_in_fork()
        if self._kineto:
            self._kineto.forget_in_fork()

    def set_alarm(self) -> None:
        with self._lock:
            edges = counts().edges
            controllers = [x.controller for x in list(self._lines.values()) if not x.has_failed]
            waits = [each.steps_to_alarm for each in controllers if each]
            wait = min(filter(None, waits), default=None)
            core.set_alarm(None if wait is None else edges + wait)

    @faults.guarded("taking windows")
    def _on_step(self) -> None:
        # Before any step has ended, another thread may be one that only fetches.
        is_main = threading.current_thread() is threading.main_thread()
        is_edge = is_main or counts().edges
        if not identity.is_loader_worker():
            lines = list(self._lines.values())
            self._ring(lambda controller: controller.on_edge() if is_edge else None, lines)

    @faults.guarded("taking windows")
    def _on_overdue(self) -> None:
        self._ring(lambda controller: controller.end_if_overdue(), list(self._lines.values()))

    def _ring(self, work: Callable[[Controller], None], lines: list[Line]) -> None:
        if self._is_ringing:
            return
        self._is_ringing = True
        try:
            for line in lines:
                line.attempt(work)
        finally:
            self._is_ringing = False
            self.set_alarm()
