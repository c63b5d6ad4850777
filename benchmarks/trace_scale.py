"""How a report's time and memory grow from 150 MB of trace to ten times that."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from processes import cost_of_report
from results import Result
from trace_inputs import public_gpu_trace, record, repeat

ROUNDS = 3
_GPU_COPIES = 3  # come to 160 MB


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    small = scratch / "small.json"
    record(small, time_torch=False)
    yield from _growth("CPU", small, scratch / "large.json")
    if trace := public_gpu_trace():
        repeat(trace, _GPU_COPIES, small)
        yield from _growth("GPU", small, scratch / "large.json")


def _growth(kind: str, small: Path, large: Path) -> Iterator[Result]:
    repeat(small, 10, large)
    costs = [cost_of_report(path) for path in (small, large) * ROUNDS + (small,)]
    # Each long run is set against the two short ones around it.
    low, ratio, high = sorted(
        2 * costs[at].wall_s / (costs[at - 1].wall_s + costs[at + 1].wall_s)
        for at in range(1, len(costs), 2)
    )
    wall_s = statistics.median(each.wall_s for each in costs[1::2])
    peak_mb = max(each.peak_mb for each in costs)
    yield Result(f"A {kind} trace of {large.stat().st_size / 1e9:.2f} GB", f"{wall_s:.1f} s")
    figure = f"{ratio:.1f} ({low:.1f} to {high:.1f})"
    yield Result("  times as long as a tenth of it", figure, "<= 12", ratio <= 12)
    yield Result("  peak memory", f"{peak_mb:.0f} MB", "< 600 MB", peak_mb < 600)
