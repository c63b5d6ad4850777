"""Reads what the emulated device really did, from the folder that EMULATED_TRUTH named."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

# As in native/truth.h. The file is rows of a kind, a start and an end, and ends in unused rows.
KERNEL, COPY, COLLECTIVE, HOST_WAIT = 1, 2, 3, 4


@dataclass(frozen=True)
class Shares:
    """Of a span of time. They overlap, so they do not add up to one."""

    # Any stream ran a kernel or a collective, which is what nvidia-smi counts.
    busy: float
    kernel: float
    # With the wait for other ranks.
    collective: float
    copy: float
    # Any thread of the host was in a synchronisation, or blocked by a full launch queue.
    waiting: float


@dataclass(frozen=True)
class Truth:
    """One rank's intervals. Times are CLOCK_MONOTONIC, as from time.monotonic_ns()."""

    intervals: NDArray[np.int64]

    def shares(self, start_ns: int, end_ns: int) -> Shares:
        if end_ns <= start_ns:
            raise ValueError(f"the span from {start_ns} to {end_ns} ns is empty")

        def share(*kinds: int) -> float:
            rows = self.intervals[np.isin(self.intervals[:, 0], kinds)]
            starts, ends = rows[np.argsort(rows[:, 1]), 1:].clip(start_ns, end_ns).T
            reached = np.maximum.accumulate(np.append(start_ns, ends))
            covered = reached[1:] - np.maximum(starts, reached[:-1])
            return float(covered.sum() / (end_ns - start_ns))

        return Shares(
            busy=share(KERNEL, COLLECTIVE),
            kernel=share(KERNEL),
            collective=share(COLLECTIVE),
            copy=share(COPY),
            waiting=share(HOST_WAIT),
        )


def read_truth(folder: Path) -> dict[int, Truth]:
    """By rank. A process that never used the device leaves no file."""
    parts: dict[int, list[NDArray[np.int64]]] = {}
    for path in folder.glob("rank-*.intervals"):
        rows = np.fromfile(path, np.int64).reshape(-1, 3)
        parts.setdefault(int(path.name.split("-")[1]), []).append(rows[rows[:, 0] != 0])
    return {rank: Truth(np.concatenate(parts[rank])) for rank in sorted(parts)}
