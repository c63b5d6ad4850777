"""Handlers that are ready to give to `on_trace_ready`. They can be pickled."""

from __future__ import annotations

import os
import sys
import time
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

from stepwatch.capture.schedule import closure_of
from stepwatch.system.locations import writable_folder
from stepwatch.system.package import stable_name

if TYPE_CHECKING:
    from stepwatch.api.window import Window

_Handler = TypeVar("_Handler")

_MAX_HOST_LENGTH = 24  # so that a long host name leaves room for the process id in a file's name


class _PrintTable(NamedTuple):
    """The handler that `print_table()` returns."""

    sort_by: str | None
    row_limit: int | None

    def __call__(self, window: Window) -> None:
        table = window.key_averages().table(self.sort_by, self.row_limit)
        text = f"Operators in {window._describe_steps()}, rank {window.rank}\n{table}\n"
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


class _SaveTraces(NamedTuple):
    """The handler that `save_traces()` returns."""

    folder: str
    worker_name: str | None
    use_gzip: bool

    def __call__(self, window: Window) -> None:
        import socket  # slow to import

        from stepwatch.store.folder import safe_name  # and with it msgspec

        worker = safe_name(
            self.worker_name or f"{socket.gethostname()[:_MAX_HOST_LENGTH]}_{os.getpid()}"
        )
        ending = ".pt.trace.json" + ".gz" * self.use_gzip
        window.export_chrome_trace(f"{self.folder}/{worker}.{time.time_ns()}{ending}")


@stable_name
def print_table(sort_by: str | None = None, row_limit: int | None = 10) -> _PrintTable:
    """A handler that prints each window's table of operators."""
    from stepwatch.api.key_averages import check_table_options  # it loads the reading side

    check_table_options(sort_by, row_limit)
    return _PrintTable(sort_by, row_limit)


@stable_name
def save_traces(
    dir_name: str | os.PathLike[str], worker_name: str | None = None, use_gzip: bool = False
) -> _SaveTraces:
    """A handler that saves each window to a folder or URL, under torch's *.pt.trace.json names.

    Raises ValueError now if nothing can be written there.
    """
    return _SaveTraces(writable_folder(os.fspath(dir_name)), worker_name, bool(use_gzip))


def as_plain_handler(handler: _Handler) -> _Handler:
    """Our equivalent of torch's `tensorboard_trace_handler`, which can't be pickled.

    Any other handler is returned as it is.
    """
    made = closure_of(handler, "tensorboard_trace_handler")
    if not made or not {"dir_name", "worker_name", "use_gzip"} <= made.keys():
        return handler
    return cast(_Handler, save_traces(made["dir_name"], made["worker_name"], made["use_gzip"]))
