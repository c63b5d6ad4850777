"""The size of the page for a million steps and for 1,024 ranks, and how soon it can be used.

Both runs are SIMULATED. Every phase has time in them, which is the worst case for the size.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from browser import chromium
from playwright.sync_api import Browser
from results import Result
from simulated_ranks import write_job

from stepwatch.store import rows

ROUNDS, SLOW_RANK = 5, 77
CASES = {"A million steps": (1, 1_000_000), "1,024 ranks": (1024, 10_000)}
_RARE = [rows.VALIDATION, rows.CHECKPOINT, rows.COMPILE, rows.GC, rows.HOOKS, rows.OTHER]


def _uneven(rank: int, work_ms: np.ndarray) -> None:
    work_ms[:, _RARE] = np.random.default_rng(rank).uniform(0, 0.2, (len(work_ms), len(_RARE)))
    work_ms[len(work_ms) // 3, rows.DATA] += 400
    work_ms *= 1.1 if rank == SLOW_RANK else 1


def _usable_s(browser: Browser, path: Path) -> float:
    """Until a click has zoomed the chart of steps, and that is painted."""
    with browser.new_page() as page:
        start = time.perf_counter()
        page.goto(path.as_uri())
        before = page.inner_text(".grouping")
        page.click(".steps [data-zoom=in]")
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        assert page.inner_text(".grouping") != before
        return time.perf_counter() - start


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    for name, (ranks, steps) in CASES.items():
        folder, path = scratch / str(ranks), scratch / f"{ranks}.html"
        write_job(folder, ranks, steps, _uneven)
        command = [sys.executable, "-m", "stepwatch", "report", folder, "--html", path]
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        yield Result(f"{name}: the report and its page", f"{time.perf_counter() - start:.1f} s")
        size_mb = path.stat().st_size / 1e6
        yield Result("  its size", f"{size_mb:.2f} MB", "< 5 MB", size_mb < 5)
        with chromium() as browser:
            times = [_usable_s(browser, path) for _ in range(ROUNDS)]
        measured = f"{statistics.median(times):.2f} s, at most {max(times):.2f}"
        yield Result("  usable after", measured, "< 2 s", max(times) < 2)
