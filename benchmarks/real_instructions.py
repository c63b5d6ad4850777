"""The instructions that stepwatch adds to the loop of `real_step`, in its first five seconds.

Valgrind takes seconds for one such step. So they are counted on the same model with a batch of one
token, and with a clock by which its step takes as long as the real one.
"""

import functools
import json
import shutil
import sys
import timeit
from collections.abc import Iterator
from pathlib import Path

from instructions import count_forks, in_fork, output, slowed_stepwatch
from real_step import LAYERS, STEP_S, batch_size
from results import Result

FEW, STEPS = 2, round(5 / STEP_S)  # the first leaves out starting and stopping


def _run_in_forks(size: int) -> dict[str, int]:
    import small_transformer
    import torch

    train_on = small_transformer.trainer(LAYERS)
    token, real = small_transformer.batch(1)[0, :1], small_transformer.batch(size)

    def train(steps: int) -> None:
        for x in torch.utils.data.DataLoader([token] * steps):
            train_on(x)

    train_on(real)
    train(FEW)
    tool = slowed_stepwatch(timeit.timeit(lambda: train(20), number=1) / 20 / STEP_S)
    return {"nothing": in_fork(int), "real": in_fork(lambda: train_on(real))} | {
        f"{name} {more}": in_fork(functools.partial(train, FEW + more), each)
        for name, each in (("bare", None), ("watched", tool))
        for more in (0, STEPS)
    }


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    if not shutil.which("valgrind"):
        yield Result("Real step: instructions", "not counted, since valgrind is not installed")
        return
    size = output(scratch, sys.executable, __file__).strip()
    counts = count_forks(scratch, sys.executable, __file__, size)
    real = counts["real"] - counts["nothing"]
    bare, watched = (
        (counts[f"{x} {STEPS}"] - counts[f"{x} 0"]) / STEPS for x in ("bare", "watched")
    )
    yield Result("Real step: its instructions", f"{real:,}")
    share = (watched - bare) / real
    figure = f"{watched - bare:,.0f}, or {share:.2%}"
    yield Result("Real step: added in the first five seconds", figure, "<= 0.3%", share <= 0.003)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        import small_transformer

        print(batch_size(small_transformer.trainer(LAYERS)))
    else:
        print(json.dumps(_run_in_forks(int(sys.argv[1]))))
