"""Handlers that are ready to give to `on_trace_ready`. They can be pickled."""

from __future__ import annotations

import os
import socket
import sys
import time
from typing import NamedTuple, TypeVar, cast

from stepwatch.api.key_averages import check_table_options
from stepwatch.api.window import Window, describe_steps
from stepwatch.capture.schedule import closure_of
from stepwatch.store.folder import safe_name
from stepwatch.system.locations import writable_folder
from stepwatch.system.package import stable_name

_Handler = TypeVar("_Handler")


@stable_name
class _PrintTable(NamedTuple):
    sort_by: str | None
    row_limit: int | None

    def __call__(self, window: Window) -> None:
        table = window.key_averages().table(self.sort_by, self.row_limit)
        text = f"Operators in {describe_steps(window.steps)}, rank {window.rank}\n{table}\n"
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


@stable_name
class _SaveTraces(NamedTuple):
    folder: str
    worker_name: str | None
    use_gzip: bool

    def __call__(self, window: Window) -> None:
        worker = safe_name(self.worker_name or f"{socket.gethostname()[:24]}_{os.getpid()}")
        ending = ".pt.trace.json" + ".gz" * self.use_gzip
        window.export_chrome_trace(f"{self.folder}/{worker}.{time.time_ns()}{ending}")


@stable_name
def print_table(sort_by: str | None = None, row_limit: int | None = 10) -> _PrintTable:
    """A handler that prints each window's table of operators."""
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
    """What torch's `tensorboard_trace_handler` returns can't be pickled."""
    made = closure_of(handler, "torch.profiler.profiler", "tensorboard_trace_handler")
    if not made or not {"dir_name", "worker_name", "use_gzip"} <= made.keys():
        return handler
    return cast(_Handler, save_traces(made["dir_name"], made["worker_name"], made["use_gzip"]))
