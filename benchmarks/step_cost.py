"""The time added to each step, against pytscope and TraceML."""

import itertools
import os
import random
import statistics
import subprocess
import sys
from collections.abc import Iterable, Iterator
from operator import truediv
from pathlib import Path

from results import Result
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


def _added_share(rounds: list[list[tuple[float, float]]]) -> float:
    return statistics.median(on / off - 1 for pairs in rounds for off, on in pairs)


def _interval(values: Iterable[float]) -> tuple[float, float]:
    low, *_, high = statistics.quantiles(values, n=40)
    return low, high


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    rounds: dict[str, list[list[tuple[float, float]]]] = {tool: [] for tool in TOOLS}
    for index, (at, tool) in itertools.product(range(ROUNDS), enumerate(TOOLS)):
        turn = "second" if index % 2 else "first"
        rounds[tool].append(_pairs(tool, scratch / f"{index}-{at}", peers, turn))

    # What a tool adds grows as the machine slows, so each is put at the same speed.
    bare_us = 1e6 * statistics.median(off for x in rounds.values() for y in x for off, _ in y)
    yield Result("Step: the bare step", f"{bare_us:.0f} us")
    added, drawn, draw = {}, {}, random.Random(0)
    for tool, own in rounds.items():
        added[tool] = _added_share(own) * bare_us
        # Whole rounds are drawn, since a process's layout in memory shifts all its blocks alike.
        drawn[tool] = [_added_share(draw.choices(own, k=len(own))) * bare_us for _ in range(2000)]
        target = ("<= 15 us", added[tool] <= 15) if tool == "stepwatch" else ()
        figure = "{:.1f} us ({:.1f} to {:.1f})".format(added[tool], *_interval(drawn[tool]))
        yield Result(f"Step: added by {tool}", figure, *target)
    peer = min("pytscope", "traceml", key=added.__getitem__)
    share, shares = added["stepwatch"] / added[peer], map(truediv, drawn["stepwatch"], drawn[peer])
    figure = "{:.3f} ({:.3f} to {:.3f})".format(share, *_interval(shares))
    yield Result("Step: against the cheaper peer", figure, "<= 0.125", share <= 0.125)
