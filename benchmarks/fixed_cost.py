"""What `stepwatch run` adds to a whole command: start-up and the final report."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from processes import compile_our_source
from results import Result, median_with_interval

PAIRS = 12

SHORT_TRAINING = """
import torch
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in torch.utils.data.DataLoader(torch.randn(80, 8), batch_size=4):
    model(x).sum().backward()
    optimizer.step()
"""
# Times its own children, so that only their cost is counted.
NO_TORCH = """
import subprocess, sys, time
start = time.perf_counter()
for _ in range(20):
    subprocess.run([sys.executable, "-c", "pass"])
print((time.perf_counter() - start) / 20)
"""


def _run(script: Path, watched: bool) -> tuple[float, str]:
    prefix = ["-m", "stepwatch", "run"] if watched else []
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *prefix, script],
        cwd=script.parent,
        capture_output=True,
        check=True,
        text=True,
    )
    return time.perf_counter() - start, done.stdout


def _pairs(script: Path, source: str) -> Iterator[dict[bool, tuple[float, str]]]:
    script.write_text(source)
    for index in range(PAIRS):
        order = (True, False) if index % 2 else (False, True)
        yield {watched: _run(script, watched) for watched in order}


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    compile_our_source()
    pairs = _pairs(scratch / "short.py", SHORT_TRAINING)
    added, low, high = median_with_interval([pair[True][0] - pair[False][0] for pair in pairs])
    figure = f"{added:.2f} s ({low:.2f} to {high:.2f})"
    yield Result("Start-up and final report", figure, "<= 1 s", added <= 1)

    pairs = _pairs(scratch / "no_torch.py", NO_TORCH)
    added, low, high = median_with_interval(
        [(float(pair[True][1]) - float(pair[False][1])) * 1e3 for pair in pairs]
    )
    yield Result("A process that never imports torch", f"{added:.1f} ms ({low:.1f} to {high:.1f})")
