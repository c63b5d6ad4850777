"""Records one window at a time: claims Kineto, annotates the trace, and hands it on at its end."""

import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from stepwatch.capture import kineto as torch_state
from stepwatch.capture.delivery import ClosedWindow, WindowDelivery
from stepwatch.capture.journal import WindowJournal
from stepwatch.capture.kineto import Kineto, KinetoUser
from stepwatch.capture.limits import WindowLimits
from stepwatch.capture.triggers import Answer
from stepwatch.record.native.core import core
from stepwatch.store.records import Trigger, WindowSettings

_BEHIND = "earlier windows were still waiting to be read, or for their handler"


class Annotator(Protocol):
    """Puts steps and other named ranges into the trace of one window."""

    def begin_step(self, number: int) -> None: ...

    def end_step(self) -> None: ...

    def close(self, end_ranges: bool = True) -> None: ...


@dataclass
class OpenWindow:
    """A window that is warming up or recording."""

    trigger: Trigger
    is_endless: bool = False
    answers: list[Answer] = field(default_factory=list)
    since_ns: int = 0
    annotations: Annotator | None = None  # once it records
    started_ns: int = 0


class WindowRecorder:
    """Carries out what the controller decides: it prepares, starts, and saves or drops a window."""

    def __init__(
        self,
        settings: WindowSettings,
        kineto: Kineto,
        journal: WindowJournal,
        delivery: WindowDelivery,
        annotate: Callable[[], Annotator],
        label: Callable[[], str] = str,
    ) -> None:
        self.settings, self.journal = settings, journal
        self._kineto, self._delivery, self._annotate = kineto, delivery, annotate
        self._limits, self._label = WindowLimits(settings), label
        self._user: KinetoUser | None = None
        self.open: OpenWindow | None = None

    @property
    def annotations(self) -> Annotator | None:
        """The annotator of the window that is recording, if one is."""
        window = self.open
        return window.annotations if window else None

    @property
    def holds_kineto(self) -> bool:
        """Whether Kineto is ours, as it stays after a window if another thread's profiler is on."""
        return self._user is not None and self._kineto.user is self._user

    @property
    def is_on_another_thread(self) -> bool:
        return self.holds_kineto and not self._kineto.is_mine

    @property
    def may_switch(self) -> bool:
        is_able = "torch" in sys.modules and not self.is_on_another_thread
        return is_able and torch_state.is_safe_to_switch()

    @property
    def is_overdue(self) -> bool:
        """Whether the window should end before its step does. Any thread may ask."""
        return bool(self.open and (self._kineto.was_taken_over or self._limit_reached(0)))

    def reason_to_end(self, steps: int, only_faults: bool = False) -> str | None:
        if self._kineto.was_taken_over:
            return "the script started its own profiler on another thread"
        if only_faults:
            return None
        if self._kineto.is_on_device and torch_state.device_stopped_early():
            return "the device's tracer had stopped, as when its buffers are full"
        return self._limit_reached(steps)

    def prepare(self, window: OpenWindow, user: KinetoUser) -> None:
        settings, window.since_ns, self._user = self.settings, core.now_ns(), user
        shapes = settings.record_shapes
        if shapes is None:
            shapes = window.trigger != "schedule" and not settings.emit_nvtx
        is_behind = self._delivery.is_behind and window.is_endless
        if refusal := _BEHIND if is_behind else self._kineto.claim(user, settings, shapes):
            self.give_up(window, refusal)
            return
        if missing := ", ".join(torch_state.unsupported(settings)):
            self.journal.warn(f"this torch can't trace {missing}, so windows leave that out.")
        if torch_state.stays_attached(self._kineto.profile):
            self.journal.note(
                "NVIDIA's tracer stays attached after a window, which can slow later kernel "
                "launches. Take step times from a run with no windows, or set TEARDOWN_CUPTI=1, "
                "which can crash with CUDA graphs or with windows in quick succession."
            )
        self.open = window
        self.journal.mark_open(window.since_ns)

    def start(self) -> None:
        assert self.open
        self._delivery.is_recording = True
        self._kineto.start()
        self.open.started_ns = core.now_ns()
        self._limits.begin(self.open.started_ns)
        self.open.annotations = self._annotate()

    def save(self, steps: range, unfinished_step: int | None, reason: str = "") -> bool:
        """End the window and have it saved. Return False if there was nothing to save."""
        if not self.annotations or self._kineto.was_taken_over:
            self.drop(reason)
            return False
        ended_ns, raw = core.now_ns(), None
        if not self.settings.emit_nvtx:
            raw = os.path.join(tempfile.mkdtemp(prefix="stepwatch-"), "trace.json")
        window = self._end(raw)
        if reason:
            self.journal.note(f"A window ended early, since {reason}.")
        if raw and os.path.exists(raw) and ended_ns > window.started_ns:
            self._limits.bytes_per_s = os.path.getsize(raw) / (ended_ns - window.started_ns) * 1e9
        self._delivery.submit(
            ClosedWindow(
                trigger=window.trigger,
                steps=steps,
                unfinished_step=unfinished_step,
                since_ns=window.since_ns,
                until_ns=core.now_ns(),
                recorded_ns=(window.started_ns, ended_ns),
                raw=raw,
                is_endless=window.is_endless,
                answers=window.answers,
                label=self._label(),
            )
        )
        return True

    def drop(self, reason: str | None) -> None:
        """End the window without saving it. With no reason, it does not count as missed."""
        window = self._end(None)
        if reason is not None:
            self.give_up(window, reason, was_open=True)

    def let_go(self) -> None:
        """Release Kineto, if it is still ours after a window."""
        if self.holds_kineto and not self.open:
            self._kineto.release(None)

    def abandon(self, reason: str) -> None:
        """Leave nothing switched on, as far as this thread can."""
        window, self.open = self.open, None
        try:
            if window and window.annotations:
                window.annotations.close(end_ranges=not self.is_on_another_thread)
        finally:
            if not self.is_on_another_thread:
                self.let_go()
            self._delivery.is_recording = False
            if window:
                self.give_up(window, reason, was_open=True)

    def give_up(self, window: OpenWindow, reason: str, was_open: bool = False) -> None:
        """Log that a window was missed, and tell whoever asked for it."""
        self.journal.missed(window.trigger, 1, window.since_ns if was_open else None)
        self.journal.note(f"A window was not captured, since {reason}.")
        for answer in window.answers:
            answer(False, reason)

    def wait_for_handlers(self) -> None:
        self._delivery.finish()

    def _end(self, export_to: str | None) -> OpenWindow:
        window, self.open = self.open, None
        assert window
        try:
            if window.annotations:
                window.annotations.close()
            self._kineto.release(export_to)
        finally:
            self._delivery.is_recording = False
        return window

    def _limit_reached(self, steps: int) -> str | None:
        return self._limits.reached(core.now_ns(), steps) if self.annotations else None
