"""Whether a step is slower after a window. Both copies are recorded, and one has taken one."""

from collections.abc import Iterator
from pathlib import Path

import real_step
from results import Result


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    slowdown, figure = real_step.slowdown(real_step.rounds(scratch, "window"), real_step.TURNS)
    yield Result("After a window: a step is slower by", figure, "<= 1%", slowdown <= 0.01)
