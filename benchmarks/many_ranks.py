"""The report on 1,024 SIMULATED ranks of 10,000 steps, one of them 10% slower."""

import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from processes import compile_our_source
from results import Result
from simulated_ranks import write_job

ROUNDS, STEPS, FEW, MANY, SLOW_RANK = 3, 10_000, 128, 1024, 77


def _slow(rank: int, work_ms: np.ndarray) -> None:
    work_ms *= 1.1 if rank == SLOW_RANK else 1


def _report(folder: Path) -> tuple[float, float, list[int | None]]:
    """Its time, the peak memory of all its processes together, and the stragglers that it names."""
    with tempfile.TemporaryFile() as output:
        start, peak_bytes = time.perf_counter(), 0
        command = [sys.executable, "-m", "stepwatch", "report", folder, "--json"]
        process = psutil.Popen(command, stdout=output, stdin=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children()]
                peak_bytes = max(peak_bytes, sum(each.memory_info().rss for each in family))
            time.sleep(0.03)
        wall_s = time.perf_counter() - start
        output.seek(0)
        findings = json.load(output)["findings"]
    return wall_s, peak_bytes / 1e6, [x["rank"] for x in findings if x["kind"] == "straggler"]


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    compile_our_source()
    for ranks in (FEW, MANY):
        write_job(scratch / str(ranks), ranks, STEPS, _slow)
    rounds = [[_report(scratch / str(ranks)) for ranks in (FEW, MANY)] for _ in range(ROUNDS)]
    shutil.rmtree(scratch / str(MANY))
    few_s, many_s = (statistics.median(each[size][0] for each in rounds) for size in (0, 1))
    peak_mb, named = (
        max(many[1] for _, many in rounds),
        {tuple(x[2]) for each in rounds for x in each},
    )
    yield Result(f"{MANY:,} simulated ranks: the report", f"{many_s:.1f} s", "< 20 s", many_s < 20)
    yield Result("  peak memory", f"{peak_mb:.0f} MB", "< 1000 MB", peak_mb < 1000)
    yield Result(
        "  stragglers named", str(sorted(named)), f"rank {SLOW_RANK}", named == {(SLOW_RANK,)}
    )
    ratio = many_s / few_s
    yield Result(f"  times as long as {FEW} ranks", f"{ratio:.1f}", "<= 8", ratio <= MANY / FEW)
