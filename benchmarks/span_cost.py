"""A million spans in a tight loop, against Lightning's SimpleProfiler."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from results import Result

import stepwatch

SPANS = 1_000_000
ROUNDS = 9


def _ours(out: Path) -> tuple[float, int]:
    profiler = stepwatch.profile(out, quiet=True).start()
    start = time.perf_counter()
    for _ in range(SPANS):
        with stepwatch.span("work"):
            pass
    profiler.stop()  # aggregates and writes what is left
    return time.perf_counter() - start, profiler.report().spans[0].calls


def _lightning() -> float:
    """Its summary, which aggregates, is left out in its favour."""
    from lightning.pytorch.profilers import SimpleProfiler

    profiler = SimpleProfiler()
    start = time.perf_counter()
    for _ in range(SPANS):
        with profiler.profile("work"):
            pass
    return time.perf_counter() - start


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    rounds = [(_lightning(), *_ours(scratch / f"spans-{index}")) for index in range(ROUNDS)]
    theirs, ours, calls = zip(*rounds, strict=True)
    ratio = statistics.median(their / our for their, our, _ in rounds)
    yield Result("Span: SimpleProfiler", f"{statistics.median(theirs) / SPANS * 1e9:,.0f} ns")
    yield Result("Span: stepwatch", f"{statistics.median(ours) / SPANS * 1e9:,.0f} ns")
    yield Result("Span: ratio", f"1/{ratio:.1f}", "<= 1/8", ratio >= 8)
    yield Result("Span: dropped of a million", f"{SPANS - min(calls)}", "0", min(calls) == SPANS)
