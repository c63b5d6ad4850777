"""What loops that keep starting processes take under `stepwatch run`, against their time alone."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from processes import compile_our_source
from results import Result, median_with_interval

RUNS, ROUNDS = 18, 6
MOST = 1.1

# Each does one round for each line that it is sent. A run is short, since the first workers of a
# run are the ones that are recorded most closely.
START = """
import gc, io, multiprocessing, sys, time, torch
torch.set_num_threads(1)
model = torch.nn.Linear(8, 1)
def task(number):
    torch.save(torch.ones(4), io.BytesIO())
def pools():
    for batch in torch.utils.data.DataLoader(torch.ones(80, 8), batch_size=8):
        model(batch).sum().backward()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(task, range(4))
def workers():
    options = {"batch_size": 8, "num_workers": 16, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(torch.randn(256, 8), **options)
    for batch in loader:
        model(batch).sum().backward()
print(flush=True)
for _ in sys.stdin:
    gc.collect()  # or one side may have a full collection due, which each of its forks would run
    start = time.perf_counter()
    globals()[sys.argv[1]]()
    print(time.perf_counter() - start, flush=True)
"""
LOOPS = {"pools": "A pool in each step", "workers": "16 workers that restart"}


def _ratio(script: Path, loop: str, first: int) -> float:
    """Of one run's rounds in all. The two sides take turns."""
    sides = [
        subprocess.Popen(
            [sys.executable, *prefix, script, loop],
            cwd=script.parent,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )
        for prefix in ([], ["-m", "stepwatch", "run"])
    ]
    for side in sides:
        side.stdout.readline()
    totals_s = [0.0, 0.0]
    for turn in range(first, first + 2 * ROUNDS):
        index = (turn + 1) // 2 % 2
        sides[index].stdin.write(b"\n")
        totals_s[index] += float(sides[index].stdout.readline())
    for side in sides:
        side.communicate()
    return totals_s[1] / totals_s[0]


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    compile_our_source()
    (script := scratch / "children.py").write_text(START)
    for loop, name in LOOPS.items():
        ratio, low, high = median_with_interval([_ratio(script, loop, 2 * x) for x in range(RUNS)])
        yield Result(name, f"{ratio:.3f} ({low:.3f} to {high:.3f})", f"<= {MOST}", ratio <= MOST)
