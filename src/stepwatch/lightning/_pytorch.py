"""Stands in for Lightning's PyTorchProfiler."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
import time
import warnings
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from stepwatch.api.profiler import pickles
from stepwatch.instrument.torch import compiling
from stepwatch.lightning._base import Profiler, Unrecorded
from stepwatch.lightning._labels import ACTION_PREFIX, Role, role_of
from stepwatch.lightning._options import (
    DEFAULT,
    check_options,
    check_table_options,
    default_sort_key,
)
from stepwatch.lightning._packages import import_torch, misconfiguration
from stepwatch.record import faults
from stepwatch.record.lifecycle.environment import is_disabled
from stepwatch.record.native.uncompiled import uncompiled, uncompiled_wrapper
from stepwatch.record.spans.span import MAX_NAMES
from stepwatch.system.locations import remove

if TYPE_CHECKING:
    from stepwatch.api.window import Window
    from stepwatch.lightning._results import Results
    from stepwatch.lightning._stage_windows import StageWindows

_TOO_SHORT = (
    "The PyTorch Profiler default schedule will be overridden as there is not enough steps to "
    "properly record traces."
)


class PyTorchProfiler(Profiler):
    """Records operators in windows, through torch.profiler, whose options it also takes."""

    STEP_FUNCTIONS: ClassVar = {"training_step", "validation_step", "test_step", "predict_step"}
    AVAILABLE_SORT_KEYS: ClassVar = {
        *(f"{device}_time{total}" for device in ("cpu", "cuda") for total in ("", "_total")),
        *(f"{own}{device}_memory_usage" for device in ("cpu", "cuda") for own in ("", "self_")),
        "count",
    }

    def __init__(
        self,
        dirpath: str | Path | None = None,
        filename: str | None = None,
        group_by_input_shapes: bool = False,
        emit_nvtx: bool = False,
        export_to_chrome: bool = True,
        row_limit: int = 20,
        sort_by_key: str | None = None,
        record_module_names: bool = True,
        table_kwargs: dict[str, Any] | None = None,
        **profiler_kwargs: Any,
    ) -> None:
        output_filename = profiler_kwargs.pop("output_filename", None)
        super().__init__(dirpath, filename, output_filename=output_filename)
        options = self._options = check_options(profiler_kwargs, emit_nvtx)
        sort_by = sort_by_key or default_sort_key(options.settings)
        if sort_by not in self.AVAILABLE_SORT_KEYS:
            raise misconfiguration(
                f"Found sort_by_key: {sort_by}. Should be within {self.AVAILABLE_SORT_KEYS}. "
            )
        check_table_options(table_kwargs or {})
        self._table_options = {"sort_by": sort_by, "row_limit": row_limit, **(table_kwargs or {})}
        self._by_shape = bool(group_by_input_shapes and options.settings.record_shapes)
        self._exports, self._labels_modules = export_to_chrome, record_module_names
        self._local_rank = options.local_rank
        self._lost_options: list[str] = []
        vars(self).update(_nothing_recorded())
        self._windows: StageWindows | None
        self._results: Results | None
        self._roles: dict[str, Role]
        self._idle: dict[str, Unrecorded]
        self._exported: deque[str]
        self._open_actions: int
        self._is_reported: bool
        self._has_updated: bool
        self._lacked_a_folder: bool

    @property
    def profiler(self) -> Any:
        """torch's profiler. Between a stage's windows, it is one that does not run."""
        return self._windows and (self._windows.kineto.profile or import_torch().profiler.profile())

    @profiler.setter
    def profiler(self, value: None) -> None:
        self._finish()

    @property
    def function_events(self) -> Any:
        """torch's `EventList` of the newest windows. It is built when it is first read."""
        return self._results.events() if self._results else None

    @function_events.setter
    def function_events(self, events: Any) -> None:
        if self._results:
            self._results.replace_events(events)

    @property
    def profiled_actions(self) -> dict[str, list[Any]]:
        """The events inside each labelled action. With no Trainer, reading it ends the window."""
        if not (self._open_actions or self._running_trainer()):
            self._finish()
        labels = {
            x.label: x.label.removeprefix(ACTION_PREFIX) for x in self._roles.values() if x.label
        }
        return self._results.by_action(labels) if self._results else {}

    @uncompiled_wrapper
    def profile(self, action_name: str) -> contextlib.AbstractContextManager[str]:
        if compiling.is_on():
            return contextlib.nullcontext(action_name)
        # Between windows, most actions matter to nothing.
        windows, idle = self._windows, self._idle.get(action_name)
        return (
            idle if idle and windows and not windows.annotations else super().profile(action_name)
        )

    @uncompiled_wrapper
    def start(self, action_name: str) -> None:
        if not compiling.is_on():
            self._start(action_name)

    @uncompiled_wrapper
    def stop(self, action_name: str) -> None:
        if not compiling.is_on():
            self._stop(action_name)

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        self._finish()
        preset = self._options.local_rank
        super().setup(stage, preset if local_rank is None else local_rank, log_dir)
        self._roles, self._idle = {}, {}
        if self._running_trainer():
            self._begin()

    def summary(self) -> str:
        self._finish()
        results = self._results
        if not results:
            return ""
        notes = "".join(f"{os.linesep}Note: {note}" for note in dict.fromkeys(results.notes))
        if not results.averages:
            return self._title() + notes + os.linesep if notes else ""
        table = results.table(**self._table_options)
        return self._stats_to_str({"records": table}) + notes + os.linesep * bool(notes)

    def teardown(self, stage: str | None = None) -> None:
        try:
            self._finish()
        finally:
            self._is_reported, self._open_actions = True, 0
            super().teardown(stage)

    def __getstate__(self) -> dict[str, Any]:
        options = self._options
        lost = {
            name: fallback
            for name, fallback in {"schedule": DEFAULT, "handler": DEFAULT, "for_torch": {}}.items()
            if not pickles(getattr(options, name))
        }
        kept = {"_options": dataclasses.replace(options, **lost), "_lost_options": list(lost)}  # type: ignore[arg-type]
        return super().__getstate__() | _nothing_recorded() | kept

    def __deepcopy__(self, memo: object) -> PyTorchProfiler:
        twin = object.__new__(type(self))
        state = super().__getstate__() | _nothing_recorded()
        options = state.pop("_options")  # its functions can be shared, and torch's can't be copied
        vars(twin).update(copy.deepcopy(state), _options=options)
        return twin

    @uncompiled
    def _start(self, name: str) -> None:
        self._open_actions += 1
        if not self._windows:
            if name.endswith(".configure_callbacks"):  # a Trainer, which has yet to call setup()
                return
            self._begin()
        if not (windows := self._windows):
            return
        role = self._roles.get(name) or self._learn_role(name)
        if role.opens:
            windows.attempt(windows.before_step, role.kind)
            if windows.was_too_short:
                windows.was_too_short = False
                _warn(_TOO_SHORT)
        if role.names_traces:
            windows.name_traces(role.kind, name)
        if windows.annotations:
            windows.attempt(windows.end_if_overdue)
        if windows.annotations and role.label:
            windows.annotations.change(name, role.label, True)

    @uncompiled
    def _stop(self, name: str) -> None:
        self._open_actions = max(0, self._open_actions - 1)
        windows, role = self._windows, self._roles.get(name)
        if not (windows and role):
            return
        if windows.annotations:
            windows.annotations.change(name, "", False)
        if role.updates:
            self._has_updated = True
        elif role.completes:
            windows.after_step(role.kind, self._has_updated or name != "run_training_batch")
            self._has_updated = False

    def _learn_role(self, name: str) -> Role:
        is_in_trainer = bool(self._running_trainer())
        role = role_of(name, self.STEP_FUNCTIONS, self._options.labelled, is_in_trainer)
        if len(self._roles) < MAX_NAMES:
            self._roles[name] = role
            is_stock = (type(self).start, type(self).stop) == (
                PyTorchProfiler.start,
                PyTorchProfiler.stop,
            )
            if is_stock and not (role.kind or role.updates):
                self._idle[name] = Unrecorded(self, name)
        return role

    def _begin(self) -> None:
        options = self._options
        if not options.is_enabled or is_disabled():
            return
        # These load the capturing and reading sides, which `import stepwatch.lightning` does not.
        from stepwatch.lightning._results import Results
        from stepwatch.lightning._stage_windows import StageWindows

        for name in self._lost_options:
            given = {"handler": "on_trace_ready", "for_torch": "options for torch"}.get(name, name)
            faults.warn(f"PyTorchProfiler's {given} could not be pickled, so the default is used.")
        if self._is_reported or not self._results:
            settings, with_flops = options.settings, bool(options.for_torch.get("with_flops"))
            self._results = Results(settings.keep_windows, settings.profile_memory, with_flops)
            self._is_reported = False
        trainer = self._running_trainer()
        model = trainer.lightning_module if trainer and self._labels_modules else None
        self._exported = deque()
        self._windows = StageWindows(options, self._results, trainer, model, self._on_window)

    def _finish(self) -> None:
        windows, self._windows = self._windows, None
        if windows:
            windows.finish(self._by_shape)
        if self._lacked_a_folder:
            self._lacked_a_folder = False
            _warn("The PyTorchProfiler failed to export trace as `dirpath` is None")

    def _on_window(self, window: Window) -> None:
        """Hand a window to the handler, or export it. This runs off the training thread."""
        handler, metric, action = self._options.handler, self._options.stack_metric, window._label
        if callable(handler):
            handler(window)
        elif handler and action and not self.dirpath:
            self._lacked_a_folder = True
        elif handler and action:
            if self._exports:
                self._export(window, self._path(action, f".{time.time_ns()}.pt.trace.json"))
            if metric:
                window.export_stacks(self._path(action, ".stack"), metric)

    def _export(self, window: Window, path: str) -> None:
        window.export_chrome_trace(path)
        if window._is_endless:
            self._exported.append(path)
            if len(self._exported) > self._options.settings.keep_windows:
                remove(self._exported.popleft())

    def _writes_files(self) -> bool:
        exports = self._options.handler == DEFAULT and (self._exports or self._options.stack_metric)
        return self._options.is_enabled and (bool(exports) or super()._writes_files())


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _nothing_recorded() -> dict[str, Any]:
    return {
        **dict.fromkeys(["_windows", "_results"]),
        **dict.fromkeys(["_is_reported", "_has_updated", "_lacked_a_folder"], False),
        "_roles": {},
        "_idle": {},
        "_exported": deque(),
        "_open_actions": 0,
    }
