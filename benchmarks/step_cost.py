"""The time added to each step, against pytscope and TraceML."""

import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from results import Result, median_with_interval
from turns import read_halves

ROUNDS = 4
LOOP = str(Path(__file__).with_name("step_loop.py"))


def _command(tool: str, peers: Path) -> list[str]:
    if tool == "traceml":
        hosts = ("--master-addr", "--aggregator-host", "--aggregator-bind-host")
        on_loopback = [word for option in hosts for word in (option, "127.0.0.1")]
        return [str(peers / "traceml"), "run", *on_loopback, LOOP, "--args"]
    return [str(peers / "python") if tool == "pytscope" else sys.executable, LOOP]


def _pairs(tool: str, folder: Path, peers: Path, turn: str) -> list[tuple[float, float]]:
    folder.mkdir()
    variables = os.environ | {"PATH": f"{peers}{os.pathsep}{os.environ['PATH']}"}
    command = [*_command(tool, peers), tool, str(folder), turn]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{tool} failed:\n{done.stdout}{done.stderr}")
    return list(zip(*read_halves(folder), strict=True))


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    # "nothing" shows the method's own error.
    tools = ("nothing", "stepwatch", "pytscope", "traceml")
    pairs: dict[str, list[tuple[float, float]]] = {tool: [] for tool in tools}
    for index in range(ROUNDS):
        for tool in pairs:
            turn = "second" if index % 2 else "first"
            pairs[tool] += _pairs(tool, scratch / f"{tool}-{index}", peers, turn)

    bare_us = statistics.median(off for off, _ in pairs["stepwatch"]) * 1e6
    yield Result("Step: the bare step", f"{bare_us:.0f} us")
    added = {}
    for tool, measured in pairs.items():
        added[tool], low, high = median_with_interval([(on - off) * 1e6 for off, on in measured])
        target = ("<= 15 us", added[tool] <= 15) if tool == "stepwatch" else ()
        figure = f"{added[tool]:.1f} us ({low:.1f} to {high:.1f})"
        yield Result(f"Step: added by {tool}", figure, *target)
    share = added["stepwatch"] / min(added["pytscope"], added["traceml"])
    yield Result("Step: against the cheaper peer", f"{share:.3f}", "<= 0.125", share <= 0.125)
