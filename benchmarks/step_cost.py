"""The time added to each step, against pytscope and TraceML."""

import itertools
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from results import Result, median_with_interval
from turns import read_halves

ROUNDS = 4
# "nothing" shows the method's own error. Ours comes most often, being hardest to tell from that.
TOOLS = ("nothing", "stepwatch", "pytscope", "stepwatch", "traceml", "stepwatch")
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
    pairs: dict[str, list[tuple[float, float]]] = {tool: [] for tool in TOOLS}
    for index, (at, tool) in itertools.product(range(ROUNDS), enumerate(TOOLS)):
        turn = "second" if index % 2 else "first"
        pairs[tool] += _pairs(tool, scratch / f"{index}-{at}", peers, turn)

    # What a tool adds grows as the machine slows, so each is put at the same speed.
    bare_us = statistics.median(off for each in pairs.values() for off, _ in each) * 1e6
    yield Result("Step: the bare step", f"{bare_us:.0f} us")
    added = {}
    for tool, measured in pairs.items():
        added[tool] = median_with_interval([(on / off - 1) * bare_us for off, on in measured])
        target = ("<= 15 us", added[tool][0] <= 15) if tool == "stepwatch" else ()
        figure = "{:.1f} us ({:.1f} to {:.1f})".format(*added[tool])
        yield Result(f"Step: added by {tool}", figure, *target)
    peer_us = min(added["pytscope"][0], added["traceml"][0])
    share, low, high = (us / peer_us for us in added["stepwatch"])
    figure = f"{share:.3f} ({low:.3f} to {high:.3f})"
    yield Result("Step: against the cheaper peer", figure, "<= 0.125", share <= 0.125)
