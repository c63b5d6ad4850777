"""What a profiler adds to each of Lightning's batches: StepwatchProfiler against SimpleProfiler.

Two copies of one fit take turns with all their threads on one core, and compare CPU time.
"""

import json
import logging
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from results import Result, median_with_interval
from turns import Turns, leave_original_pages_behind

ROUNDS, TURNS, BATCHES_PER_TURN, TURNS_PER_FIGURE = 6, 600, 10, 100
TOOLS = ("nothing", "StepwatchProfiler", "SimpleProfiler")


def _fit(tool: str, folder: Path, goes_first: bool) -> None:
    import lightning
    import torch
    from lightning.pytorch.profilers import SimpleProfiler

    from stepwatch.lightning import StepwatchProfiler

    class Smallest(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, x: torch.Tensor) -> torch.Tensor:
            return self.layer(x).sum()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), lr=1e-9)

    class TakingTurns(torch.utils.data.Dataset):
        """Here, so that the Trainer has its default callbacks and no other."""

        def __len__(self) -> int:
            return TURNS * BATCHES_PER_TURN + 1

        def __getitem__(self, index: int) -> torch.Tensor:
            if index % BATCHES_PER_TURN == 0:
                turns.wait_for_next()
                readings.append(time.process_time())
            return x

    def fit(profiler: object, data: object) -> None:
        trainer = lightning.Trainer(profiler=profiler, max_epochs=1, default_root_dir=folder / name)
        trainer.fit(Smallest(), torch.utils.data.DataLoader(data))

    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    x, readings, name = torch.ones(4), [], "warm-up"
    fit(StepwatchProfiler(folder / "warm-up-run", quiet=True), [x] * 20)  # so that heaps are alike
    time.sleep(0.3)

    leave_original_pages_behind()
    turns, profiler = Turns(goes_first), None
    name = "tool" if turns.has_tool else "bare"
    if turns.has_tool and tool != "nothing":
        is_ours = tool == "StepwatchProfiler"
        profiler = StepwatchProfiler(folder / "run", quiet=True) if is_ours else SimpleProfiler()
    fit(profiler, TakingTurns())
    turns.hand_over()
    edges = readings[::TURNS_PER_FIGURE]
    batch_s = [(b - a) / TURNS_PER_FIGURE / BATCHES_PER_TURN for a, b in pairwise(edges)]
    (folder / f"{name}.json").write_text(json.dumps(batch_s))
    turns.end()


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    pairs: dict[str, list[tuple[float, float]]] = {tool: [] for tool in TOOLS}
    for index in range(ROUNDS):
        for tool in TOOLS:
            (folder := scratch / f"{tool}-{index}").mkdir()
            command = [sys.executable, __file__, tool, folder, "second" if index % 2 else "first"]
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            times = (json.loads((folder / f"{x}.json").read_text()) for x in ("bare", "tool"))
            pairs[tool] += zip(*times, strict=True)
    bare_us = statistics.median(off for off, _ in pairs["nothing"]) * 1e6
    yield Result("Lightning: a batch with no profiler", f"{bare_us:.0f} us")
    added = {x: median_with_interval([(on - off) * 1e6 for off, on in pairs[x]]) for x in TOOLS}
    for tool, (middle, low, high) in added.items():
        is_less = middle < added["SimpleProfiler"][0]
        target = ("< Simple's", is_less) if tool == "StepwatchProfiler" else ()
        yield Result(f"  added by {tool}", f"{middle:.1f} us ({low:.1f} to {high:.1f})", *target)


if __name__ == "__main__":
    _fit(sys.argv[1], Path(sys.argv[2]), goes_first=sys.argv[3] == "first")
