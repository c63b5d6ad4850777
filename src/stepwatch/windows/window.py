"""A saved window, as `on_trace_ready` gets it."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepwatch._errors import InputError

if TYPE_CHECKING:
    from stepwatch.analysis.traces.report import Operator
    from stepwatch.windows.averages import KeyAverages
    from stepwatch.windows.delivery import Taken

_METRICS = (
    "self_cpu_time_total",
    "self_device_time_total",
    "self_cuda_time_total",
    "self_xpu_time_total",
)


class Window:
    """`path` is a Chrome trace in the run folder. Of an endless schedule, later ones replace it."""

    def __init__(self, path: Path, taken: Taken, rank: int, operators: list[Operator]) -> None:
        self.path = path
        self.steps = list(taken.steps)
        self.step_num = taken.steps.stop  # the step after it, as torch's profiler has in a handler
        self.rank = rank
        self._operators, self._label, self._is_endless = operators, taken.label, taken.is_endless

    def key_averages(
        self, group_by_input_shape: bool = False, group_by_stack_n: int = 0
    ) -> KeyAverages:
        from stepwatch.windows.averages import key_averages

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
        from stepwatch._parallel import call_in_a_process
        from stepwatch.windows.queries import folded_stacks

        on_device = check_metric(metric) != _METRICS[0]
        text = call_in_a_process(folded_stacks, (self._trace(), on_device))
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
    import gzip

    from stepwatch.traces.locations import create

    with create(os.fspath(path)) as file:
        if os.fspath(path).endswith(".gz"):
            with gzip.GzipFile(fileobj=file, mode="wb", compresslevel=4) as packed:
                yield packed
        else:
            yield file
