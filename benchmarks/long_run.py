"""A million real steps: memory, disk, and the time to report."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from results import Result

STEPS = 1_000_000
SLOW_S = 300

TRAINING = """
import json, sys, time, psutil, torch
steps, pause_s = int(sys.argv[1]), float(sys.argv[2])
torch.set_num_threads(1)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
loader = torch.utils.data.DataLoader([torch.randn(4, 8)] * (steps // 20), batch_size=None)
resident = []
for epoch in range(20):
    for x in loader:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        if pause_s:
            time.sleep(pause_s)
    resident.append(psutil.Process().memory_info().rss / 1e6)
print(json.dumps(resident))
"""


def _python(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True, text=True).stdout


def _bytes_in(folder: Path) -> int:
    """Without the page, which is written once and does not grow with the hours."""
    return sum(file.stat().st_size for file in folder.iterdir() if file.suffix != ".html")


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    script, out, slow_out = scratch / "long.py", scratch / "long", scratch / "slow"
    script.write_text(TRAINING)
    watching = ("-m", "stepwatch", "run", "--quiet", "--out")
    with ThreadPoolExecutor() as pool:  # side by side, since none of these is timed
        runs = [
            pool.submit(_python, *prefix, script, STEPS, 0) for prefix in ((), (*watching, out))
        ]
        # Slow steps are the worst case for what is written by the clock.
        _python(*watching, slow_out, script, SLOW_S * 2, 0.5)
    bare, watched = (json.loads(run.result()) for run in runs)
    extra = [ours - theirs for ours, theirs in zip(watched, bare, strict=True)]
    yield Result("Million steps: extra memory", f"{max(extra):.1f} MB", "< 20 MB", max(extra) < 20)
    growth = extra[-1] - extra[1]
    yield Result(
        "Million steps: its growth after step 100,000", f"{growth:.1f} MB", "flat", growth < 1
    )

    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        report = json.loads(_python("-m", "stepwatch", "report", "--json", out))
        seconds.append(time.perf_counter() - start)
    assert report["steps"]["count"] == STEPS
    report_s = statistics.median(seconds)
    yield Result(
        "Million steps: report, whole process", f"{report_s:.2f} s", "<= 2 s", report_s <= 2
    )
    per_step = _bytes_in(out) / STEPS
    yield Result(
        "Million steps: on disk", f"{per_step:.1f} bytes a step", "<= 150", per_step <= 150
    )

    per_hour = _bytes_in(slow_out) / SLOW_S * 3600 / 1e6
    yield Result(
        "Two steps a second: on disk", f"{per_hour:.2f} MB an hour", "<= 3 MB", per_hour <= 3
    )
