"""How much slower a step of about 10 ms is with everything on, by the wall clock.

Two copies of one loop take turns on one core, and only one is recorded. stepwatch's own threads
may use the other cores, as in a real run. Halfway they change roles, and a new run begins.
"""

import contextlib
import os
import random
import statistics
import subprocess
import sys
import threading
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

from results import Result
from turns import Turns, leave_original_pages_behind, read_halves, save_half

ROUNDS = 8
TURNS, STEPS_PER_TURN = 500, 3
FIRST_TURNS = 80  # about the first five seconds, when sampling is densest
LAYERS, STEP_S = 2, 0.01
WINDOW_STEPS = 8  # in which a window is opened and closed

Round = tuple[list[float], list[float]]  # each turn's seconds, without and with


def batch_size(train_on: Callable[..., None]) -> int:
    import small_transformer

    def step_s(size: int) -> float:
        x = small_transformer.batch(size)
        return min(timeit.repeat(lambda: train_on(x), number=1, repeat=5))

    return min(range(2, 41, 2), key=lambda n: abs(step_s(n) - STEP_S))


def _train(scratch: Path, difference: str, goes_first: bool) -> None:
    """The copies differ in that one is "recorded", or in that one has taken a "window"."""
    import small_transformer
    import torch

    import stepwatch

    train_on = small_transformer.trainer(LAYERS)
    size = batch_size(train_on)
    samples = [small_transformer.batch(1)[0]] * size * (TURNS * STEPS_PER_TURN + WINDOW_STEPS)
    with stepwatch.profile(scratch / "warm-up", quiet=True):  # so that both heaps are alike
        pass
    time.sleep(0.3)

    def half(turns: Turns, has_tool: bool) -> list[float]:
        seconds, has_window, cores = [], threading.Event(), os.sched_getaffinity(0)
        out = scratch / ("tool" if has_tool else "bare") / str(os.getpid())
        tool = stepwatch.profile(out, quiet=True, on_trace_ready=lambda _: has_window.set())
        with tool if has_tool or difference == "window" else contextlib.nullcontext():
            batches = iter(torch.utils.data.DataLoader(samples, size))
            if takes_window := has_tool and difference == "window":
                tool.capture(steps=3)
            for _ in range(WINDOW_STEPS if difference == "window" else 1):
                train_on(next(batches))
            assert not takes_window or has_window.wait(60)
            os.sched_setaffinity(0, {max(cores)})  # this thread only
            for _ in range(TURNS):
                turns.wait_for_next()
                start = time.perf_counter()
                for _ in range(STEPS_PER_TURN):
                    train_on(next(batches))
                seconds.append(time.perf_counter() - start)
            turns.wait_for_next()
        assert not has_tool or tool.report().functions
        os.sched_setaffinity(0, cores)
        turns.wait_for_next()  # so that no run ages while the other copy makes its report
        return seconds

    leave_original_pages_behind()
    turns = Turns(goes_first)
    for has_tool in turns.roles(swaps=difference != "window"):
        save_half(scratch, has_tool, half(turns, has_tool))
    turns.hand_over()
    turns.end()


def rounds(scratch: Path, difference: str) -> list[Round]:
    measured = []
    for index in range(ROUNDS):
        folder = scratch / str(index)
        folder.mkdir()
        turn = "second" if index % 2 else "first"
        subprocess.run([sys.executable, __file__, folder, difference, turn], check=True)
        measured.append(read_halves(folder))
    return measured


def slowdown(measured: list[Round], turns: int) -> tuple[float, str]:
    """The mean over rounds, which counts rare pauses too, and its 95% bootstrap interval."""
    each = [sum(tool[:turns]) / sum(bare[:turns]) - 1 for bare, tool in measured]
    draw = random.Random(0)
    means = sorted(statistics.fmean(draw.choices(each, k=len(each))) for _ in range(2000))
    mean = statistics.fmean(each)
    return mean, f"{mean:.2%} ({means[50]:.2%} to {means[-51]:.2%})"


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    measured = rounds(scratch, "recorded")
    step_s = statistics.median(s for bare, _ in measured for s in bare) / STEPS_PER_TURN
    yield Result("Real step: the bare step", f"{step_s * 1e3:.1f} ms")
    share, figure = slowdown(measured, TURNS)
    yield Result("Real step: slower by", figure, "<= 0.3%", share <= 0.003)
    share, figure = slowdown(measured, FIRST_TURNS)
    yield Result("Real step: in the first five seconds", figure, "<= 0.6%", share <= 0.006)


if __name__ == "__main__":
    _train(Path(sys.argv[1]), sys.argv[2], goes_first=sys.argv[3] == "first")
