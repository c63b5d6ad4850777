"""A saved window, as `on_trace_ready` gets it."""

from __future__ import annotations

import contextlib
import gzip
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stepwatch.api.key_averages import KeyAverages, key_averages
from stepwatch.capture.delivery import Handler, SavedWindow
from stepwatch.system.errors import InputError
from stepwatch.system.helper_processes import call_in_a_process
from stepwatch.system.locations import create
from stepwatch.system.package import stable_name

_FOLDED_STACKS = "stepwatch.api.window_queries:folded_stacks"
_METRICS = (
    "self_cpu_time_total",
    "self_device_time_total",
    "self_cuda_time_total",
    "self_xpu_time_total",
)


@stable_name
class Window:
    """`path` is a Chrome trace in the run folder. Of an endless schedule, later ones replace it."""

    def __init__(self, saved: SavedWindow) -> None:
        closed = saved.closed
        self.path: Path = saved.path
        self.steps = list(closed.steps)
        self.step_num = closed.steps.stop  # the step after it, as torch's profiler has in a handler
        self.rank = saved.rank
        self._operators, self._label, self._is_endless = (
            saved.operators,
            closed.label,
            closed.is_endless,
        )

    def key_averages(
        self, group_by_input_shape: bool = False, group_by_stack_n: int = 0
    ) -> KeyAverages:
        paths = [self._trace()] if group_by_input_shape or group_by_stack_n else []
        return key_averages(self._operators, paths, group_by_input_shape, group_by_stack_n)

    def export_chrome_trace(
        self, path: str | os.PathLike[str], use_python_export: bool = False
    ) -> None:
        """To a path or URL, gzipped if it ends in .gz. torch's handlers pass the unused option."""
        with open(self._trace(), "rb") as source, _created(path) as target:
            shutil.copyfileobj(source, target, 1 << 20)

    def export_stacks(
        self, path: str | os.PathLike[str], metric: str = "self_cpu_time_total"
    ) -> None:
        """As folded stacks, in microseconds: Python's under with_stack, and else the operators'."""
        on_device = check_metric(metric) != _METRICS[0]
        text: str = call_in_a_process(_FOLDED_STACKS, (self._trace(), on_device))
        if not text:
            raise InputError(f"this window has no {metric}, so there are no stacks to export")
        with _created(path) as target:
            target.write(text.encode())

    def _trace(self) -> str:
        if not self.path.exists():
            raise InputError(
                f"{self.path} is gone. Export it in the handler, or raise keep_windows"
            )
        return str(self.path)

    def __repr__(self) -> str:
        return f"<stepwatch.Window of {describe_steps(self.steps)} at {str(self.path)!r}>"


def given_a_window(handler: Callable[[Window], object]) -> Handler:
    return lambda saved: handler(Window(saved))


def check_metric(metric: str) -> str:
    if metric not in _METRICS:
        raise InputError(f"metric can't be {metric!r}. Give one of {', '.join(_METRICS)}")
    return metric


def describe_steps(steps: list[int]) -> str:
    if len(steps) > 1:
        return f"steps {steps[0]:,} to {steps[-1]:,}"
    return f"step {steps[0]:,}" if steps else "no whole step"


@contextlib.contextmanager
def _created(path: str | os.PathLike[str]) -> Iterator[Any]:
    with create(os.fspath(path)) as file:
        if os.fspath(path).endswith(".gz"):
            with gzip.GzipFile(fileobj=file, mode="wb", compresslevel=4) as packed:
                yield packed
        else:
            yield file
