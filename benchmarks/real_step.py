"""How much slower a step of about 10 ms is with everything on, by the wall clock.

Two copies of one loop take turns on one core, and only one is recorded. stepwatch's own threads
may use the other cores, as in a real run.
"""

import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from results import Result
from turns import Turns, leave_original_pages_behind

ROUNDS = 8
TURNS, STEPS_PER_TURN = 500, 3
FIRST_TURNS = 80  # about the first five seconds, when sampling is densest
STEP_S = 0.01


def _train(scratch: Path, goes_first: bool) -> None:
    import torch

    import stepwatch

    torch.set_num_threads(1)
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def train_on(x: torch.Tensor) -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        return time.perf_counter() - start

    # The batch size that comes closest to the step time on this machine.
    costs = {n: min(train_on(torch.randn(n, 32, 64)) for _ in range(5)) for n in range(2, 41, 2)}
    size = min(costs, key=lambda n: abs(costs[n] - STEP_S))
    samples = [torch.randn(32, 64)] * size * (TURNS * STEPS_PER_TURN + 1)
    with stepwatch.profile(scratch / "warm-up", quiet=True):  # so that both heaps are alike
        pass
    time.sleep(0.3)

    leave_original_pages_behind()
    turns, seconds = Turns(goes_first), []
    tool = stepwatch.profile(scratch / "out", quiet=True)
    with tool if turns.has_tool else contextlib.nullcontext():
        batches = iter(torch.utils.data.DataLoader(samples, size))
        train_on(next(batches))
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # this thread only
        for _ in range(TURNS):
            turns.wait_for_next()
            start = time.perf_counter()
            for _ in range(STEPS_PER_TURN):
                train_on(next(batches))
            seconds.append(time.perf_counter() - start)
        turns.hand_over()
    assert not turns.has_tool or tool.report().functions
    (scratch / ("tool.json" if turns.has_tool else "bare.json")).write_text(json.dumps(seconds))
    turns.end()


def _slowdown(rounds: list[tuple[list[float], list[float]]], turns: int) -> tuple[float, str]:
    """The mean over rounds, which counts rare pauses too, and its 95% bootstrap interval."""
    each = [sum(tool[:turns]) / sum(bare[:turns]) - 1 for bare, tool in rounds]
    draw = random.Random(0)
    means = sorted(statistics.fmean(draw.choices(each, k=len(each))) for _ in range(2000))
    mean = statistics.fmean(each)
    return mean, f"{mean:.2%} ({means[50]:.2%} to {means[-51]:.2%})"


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    rounds = []
    for index in range(ROUNDS):
        folder = scratch / str(index)
        folder.mkdir()
        turn = "second" if index % 2 else "first"
        subprocess.run([sys.executable, __file__, folder, turn], check=True)
        bare, tool = (json.loads((folder / f"{x}.json").read_text()) for x in ("bare", "tool"))
        rounds.append((bare, tool))
    step_s = statistics.median(s for bare, _ in rounds for s in bare) / STEPS_PER_TURN
    yield Result("Real step: the bare step", f"{step_s * 1e3:.1f} ms")
    slowdown, figure = _slowdown(rounds, TURNS)
    yield Result("Real step: slower by", figure, "<= 1%", slowdown <= 0.01)
    yield Result("Real step: in the first five seconds", _slowdown(rounds, FIRST_TURNS)[1])


if __name__ == "__main__":
    _train(Path(sys.argv[1]), goes_first=sys.argv[2] == "first")
