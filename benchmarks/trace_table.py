"""The operator table of a 150 MB trace: a whole `stepwatch report`, against key_averages()."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from processes import cost_of_report
from results import Result
from trace_inputs import record

ROUNDS = 3


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    path = scratch / "trace.json"
    rounds = [(record(path, time_torch=True), cost_of_report(path)) for _ in range(ROUNDS)]
    theirs_s = statistics.median(theirs for theirs, _ in rounds)
    ours_s, ours_mb = map(statistics.median, zip(*(ours for _, ours in rounds), strict=True))
    low, ratio, high = sorted(theirs / ours.wall_s for theirs, ours in rounds)
    yield Result(f"key_averages() on {path.stat().st_size / 1e6:.0f} MB", f"{theirs_s:.1f} s")
    yield Result("stepwatch report", f"{ours_s:.2f} s, {ours_mb:.0f} MB")
    yield Result("  times sooner", f"{ratio:.1f} ({low:.1f} to {high:.1f})", ">= 15", ratio >= 15)
