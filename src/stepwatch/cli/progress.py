"""Progress on stderr, once a read has proved to be long."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from stepwatch.loading.sources import TraceFile
from stepwatch.system.stderr import say
from stepwatch.system.units import size

_BAR_AFTER_S = 1.0  # so that a quick read shows no bar
_BAR_EVERY_S = 0.1  # often enough to look smooth
_LINE_EVERY_S = 5.0  # where there is no terminal. Each later line waits twice as long


@contextlib.contextmanager
def reading(sources: list[TraceFile]) -> Iterator[Callable[[int], None]]:
    """Show progress, and give a function that any thread may call with the bytes just read."""
    sizes = [each.size_bytes for each in sources]
    read_bytes, total_bytes = 0, None if None in sizes else sum(filter(None, sizes))
    lock, done = threading.Lock(), threading.Event()

    def advance(amount: int) -> None:
        nonlocal read_bytes
        with lock:
            read_bytes += amount

    def as_lines() -> None:
        wait_s = _LINE_EVERY_S
        while not done.wait(wait_s):
            say(f"read {size(read_bytes)}" + f" of {size(total_bytes or 0)}" * bool(total_bytes))
            wait_s *= 2

    def as_bar() -> None:
        if done.wait(_BAR_AFTER_S):
            return
        # Slow to import, and most reads are over by now.
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("", total=total_bytes)
            while not done.wait(_BAR_EVERY_S):
                doing = "Analysing" if read_bytes == total_bytes else "Reading"
                bar.update(task, completed=read_bytes, description=doing)

    is_terminal = bool(sys.stderr and sys.stderr.isatty())
    thread = threading.Thread(target=as_bar if is_terminal else as_lines, daemon=True)
    thread.start()
    try:
        yield advance
    finally:
        done.set()
        thread.join()
