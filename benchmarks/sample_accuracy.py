"""How far each function's sampled share is from its own timing, for stepwatch and py-spy."""

import contextlib
import itertools
import json
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from results import Result

import stepwatch

SCRIPT = Path(__file__).with_name("known_shares.py")
SECONDS = 20
CALLS = {"10 us": 1e-5, "100 us": 1e-4, "1 ms": 1e-3, "10 ms": 1e-2}
MATRICES = {"small": 16, "large": 384}  # products of about 3 us and 1 ms
TARGET = 3  # points

Shares = dict[str, float]


def _truth(command: list[str | Path]) -> Shares:
    done = subprocess.run(command, capture_output=True, text=True)
    if not (printed := re.search(r"^\{.*\}$", done.stdout, re.MULTILINE)):
        raise RuntimeError(f"{command} failed:\n{done.stdout}{done.stderr}")
    return json.loads(printed[0])


def _ours(script: list[str], out: Path, peers: Path) -> tuple[Shares, Shares]:
    truth = _truth([sys.executable, "-m", "stepwatch", "run", "--out", out, *script])
    seen = Counter[str]()
    for each in stepwatch.load(out).report().functions:
        seen[f"{each.phase} {each.function.replace('double', 'python_code')}"] += each.share
    return truth, seen


def _py_spy(script: list[str], out: Path, peers: Path) -> tuple[Shares, Shares]:
    """With its defaults, but counting sleep as the others do."""
    options = ["record", "--idle", "--format", "raw", "--output", out]
    truth = _truth([peers / "py-spy", *options, "--", sys.executable, *script])
    seen, total = Counter[str](), 0
    for line in out.read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        names = [x.partition(" (")[0].rpartition(".")[2] for x in stack.split(";")]
        if "loop" in names:
            total += int(count)
            for key in truth:
                phase, function = key.split()
                seen[key] += int(count) * (f"in_{phase}" in names and function in names)
    return truth, {name: count / total for name, count in seen.items()}


@contextlib.contextmanager
def _other_cores_busy(count: int) -> Iterator[None]:
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for each in spinners:
            each.kill()
            each.wait()


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    cores = {"a core free": 0, "none free": len(os.sched_getaffinity(0)) - 1}
    cells = [
        *itertools.product([1], cores, MATRICES, CALLS),
        *itertools.product([3], ["none free"], ["small"], CALLS),  # these get the fewest samples
    ]
    for index, (phases, free, size, call) in enumerate(cells):
        script = [str(each) for each in (SCRIPT, CALLS[call], MATRICES[size], SECONDS, phases)]
        errors = []
        with _other_cores_busy(cores[free]):
            for tool in (_ours, _py_spy):
                truth, seen = tool(script, scratch / f"{tool.__name__}-{index}", peers)
                errors.append(100 * max(abs(seen.get(x, 0) - truth[x]) for x in truth))
        figure = f"{errors[0]:.1f} points (py-spy {errors[1]:.1f})"
        name = f"Shares: {call}, {size} ops, {free}" + ", 3 phases" * (phases > 1)
        yield Result(name, figure, f"<= {TARGET}", errors[0] <= TARGET)
