"""Two copies of one process that take turns, so that a drifting machine slows both alike."""

import json
import os
import statistics
import sys
from pathlib import Path


def leave_original_pages_behind() -> None:
    """Whichever of the two copies kept them would be 1% slower."""
    if os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))


class Turns:
    """Making one forks the process. It returns when this copy's first turn comes."""

    def __init__(self, tool_goes_first: bool) -> None:
        to_bare, to_tool = os.pipe(), os.pipe()
        self.has_tool = os.fork() != 0
        own, other = (to_tool, to_bare) if self.has_tool else (to_bare, to_tool)
        self._in, self._out = own[0], other[1]
        os.close(own[1])
        if self.has_tool != tool_goes_first:
            os.read(self._in, 1)

    def roles(self, *, swaps: bool) -> list[bool]:
        """Whether it has the tool in each half. Where its memory lies can slow a copy by 1%."""
        return [self.has_tool, not self.has_tool] if swaps else [self.has_tool]

    def hand_over(self) -> None:
        os.write(self._out, b".")

    def wait_for_next(self) -> None:
        self.hand_over()
        if not os.read(self._in, 1):
            raise RuntimeError("the other copy has died")

    def end(self) -> None:
        if not self.has_tool:
            os._exit(0)
        os.wait()


def save_half(folder: Path, has_tool: bool, seconds: list[float]) -> None:
    (folder / f"{'tool' if has_tool else 'bare'}-{os.getpid()}.json").write_text(
        json.dumps(seconds)
    )


def read_halves(folder: Path) -> tuple[list[float], list[float]]:
    """Without the tool and with it: each time's mean over the halves."""

    def means(name: str) -> list[float]:
        halves = [json.loads(each.read_text()) for each in folder.glob(f"{name}-*.json")]
        return list(map(statistics.fmean, zip(*halves, strict=True)))

    return means("bare"), means("tool")
