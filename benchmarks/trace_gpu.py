"""A whole `stepwatch report` on a public GPU trace, against HolisticTraceAnalysis."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from processes import cost_of, cost_of_report
from results import Result, median_with_interval
from trace_inputs import public_gpu_trace

ROUNDS = 9

BREAKDOWNS = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
analysis.get_temporal_breakdown(visualize=False)
analysis.get_comm_comp_overlap(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
"""


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    if not (trace := public_gpu_trace()):
        yield Result("Against HolisticTraceAnalysis", "skipped: set STEPWATCH_TRACES")
        return
    rounds = [
        (cost_of(peers / "python", "-c", BREAKDOWNS, trace.parent), cost_of_report(trace))
        for _ in range(ROUNDS)
    ]
    for name, costs in zip(
        ("HolisticTraceAnalysis", "stepwatch report"), zip(*rounds, strict=True), strict=True
    ):
        wall_s, peak_mb = map(statistics.median, zip(*costs, strict=True))
        yield Result(name, f"{wall_s:.2f} s, {peak_mb:.0f} MB")
    ratio, low, high = median_with_interval(
        [theirs.wall_s / ours.wall_s for theirs, ours in rounds]
    )
    yield Result("  times faster", f"{ratio:.1f} ({low:.1f} to {high:.1f})", ">= 5", ratio >= 5)
    share = max(ours.peak_mb / theirs.peak_mb for theirs, ours in rounds)
    yield Result("  share of its memory", f"{share:.2f}", "<= 0.5", share <= 0.5)
