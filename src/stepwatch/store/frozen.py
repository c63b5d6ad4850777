"""The stacks that faulthandler writes for a process in which no Python code can run."""

import re
from pathlib import Path

from stepwatch.store.records import Function, Stall, ThreadStack

_THREAD = re.compile(r"^(?:Current t|T)hread 0x([0-9a-f]+)", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_START = re.compile(r"Training thread: ([0-9a-f]+)\nFrozen for (\d{1,9}) s")
_LIBRARY = re.compile(
    r"[/\\](?:site|dist)-packages[/\\](\w+)|[/\\](stepwatch)[/\\]|lib[/\\]python\d|^<"
)


def frozen_file(run: Path, rank: int, pid: int) -> Path:
    return run / f"stacks-rank-{rank}-{pid}.txt"


def header(training_thread: int) -> bytes:
    """The start of the file, which is all that it holds while the process runs."""
    return b"Training thread: %x\n" % training_thread


def read_frozen(run: Path, rank: int, pid: int) -> Stall | None:
    try:
        text = frozen_file(run, rank, pid).read_text(errors="replace")
    except OSError:
        return None
    _, *parts = _THREAD.split(text)
    threads = {int(x, 16): _frames(block) for x, block in zip(parts[::2], parts[1::2], strict=True)}
    if not (threads and (start := _START.match(text))):
        return None
    ordered = [threads.pop(int(start[1], 16), []), *threads.values()]
    idle_ns = max(1, int(start[2])) * 10**9
    return Stall(0, idle_ns, threads=[ThreadStack("", each) for each in ordered])


def _frames(block: str) -> list[tuple[Function, int]]:
    frames = []
    for file, line, name in reversed(_FRAME.findall(block)):
        library = _LIBRARY.search(file)
        package = (library[1] or library[2] or "python") if library else ""
        frames.append((Function(name, name, file, 0, package, 0), int(line)))
    return frames
