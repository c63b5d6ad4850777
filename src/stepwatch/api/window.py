"""A saved window, as `on_trace_ready` gets it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from stepwatch.system.errors import InputError
from stepwatch.system.locations import create
from stepwatch.system.package import stable_name

if TYPE_CHECKING:
    from pathlib import Path

    from stepwatch.api.key_averages import KeyAverages
    from stepwatch.capture.delivery import Handler, SavedWindow

_FOLDED_STACKS = "stepwatch.api.window_queries:folded_stacks"
_CHUNK_BYTES = 1 << 20  # so that a large trace is never in memory whole
_GZIP_LEVEL = 4  # for speed rather than size, since a handler runs beside training


@stable_name
class Window:
    """One window's operators and trace, as `on_trace_ready` gets them.

    `path` is a Chrome trace in the run folder. Under an endless schedule, later ones replace it.
    """

    def __init__(self, saved: SavedWindow) -> None:
        closed = saved.closed
        self.path: Path = saved.path
        self.steps = list(closed.steps)
        self.step_num = closed.steps.stop  # the step after it, as torch's profiler has in a handler
        self.rank = saved.rank
        self._operators = saved.operators
        self._label, self._is_endless = closed.label, closed.is_endless

    def key_averages(
        self, group_by_input_shape: bool = False, group_by_stack_n: int = 0
    ) -> KeyAverages:
        from stepwatch.api.key_averages import key_averages  # the reading side

        paths = [self._trace()] if group_by_input_shape or group_by_stack_n else []
        return key_averages(self._operators, paths, group_by_input_shape, group_by_stack_n)

    def export_chrome_trace(
        self, path: str | os.PathLike[str], use_python_export: bool = False
    ) -> None:
        """Copy the trace to a path or URL, gzipped if that ends in .gz.

        `use_python_export` does nothing, and is here because torch's handlers pass it.
        """
        import shutil  # slow to import

        with open(self._trace(), "rb") as source, _created(path) as target:
            shutil.copyfileobj(source, target, _CHUNK_BYTES)

    def export_stacks(
        self, path: str | os.PathLike[str], metric: str = "self_cpu_time_total"
    ) -> None:
        """Write folded stacks, in microseconds: Python's under with_stack, or else operators'."""
        from stepwatch.api.options import check_metric  # and with it msgspec
        from stepwatch.system.helper_processes import call_in_a_process

        on_device = check_metric(metric) != "self_cpu_time_total"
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

    def _describe_steps(self) -> str:
        if len(self.steps) > 1:
            return f"steps {self.steps[0]:,} to {self.steps[-1]:,}"
        return f"step {self.steps[0]:,}" if self.steps else "no whole step"

    def __repr__(self) -> str:
        return f"<stepwatch.Window of {self._describe_steps()} at {str(self.path)!r}>"


def given_a_window(handler: Callable[[Window], object]) -> Handler:
    """A handler of saved windows that calls the user's with the public `Window`."""
    return lambda saved: handler(Window(saved))


@contextlib.contextmanager
def _created(path: str | os.PathLike[str]) -> Iterator[Any]:
    import gzip  # slow to import

    with create(os.fspath(path)) as file:
        if os.fspath(path).endswith(".gz"):
            with gzip.GzipFile(fileobj=file, mode="wb", compresslevel=_GZIP_LEVEL) as packed:
                yield packed
        else:
            yield file
