"""What PyTorchProfiler adds to a whole fit of a small transformer: ours against Lightning's.

A copy with the profiler and one without take turns of one batch. Each counts the wall time of its
own turns, from before the profiler is built until fit() has returned.
"""

import importlib
import json
import logging
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from processes import compile_our_source
from results import Result, median_with_interval
from turns import Turns, leave_original_pages_behind

ROUNDS, TRAINING_BATCHES, VALIDATION_BATCHES = 7, 200, 20


def _fit(tool: str, folder: Path, goes_first: bool) -> None:
    import lightning
    import small_transformer
    import torch

    class Encoder(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = small_transformer.encoder(layers=4)

        def training_step(self, x: torch.Tensor) -> torch.Tensor:
            return self.encoder(x).square().mean()

        validation_step = training_step

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), lr=1e-5)

    def take_turn(batches: list[torch.Tensor]) -> torch.Tensor:
        nonlocal waited_s
        start = time.perf_counter()
        turns.wait_for_next()
        waited_s += time.perf_counter() - start
        return batches[0]

    def fit(profiler: object, counts: tuple[int, int], collate: object) -> None:
        x = small_transformer.batch(8)
        loaders = [torch.utils.data.DataLoader([x] * n, collate_fn=collate) for n in counts]
        trainer = lightning.Trainer(profiler=profiler, max_epochs=1, default_root_dir=folder / name)
        trainer.fit(Encoder(), *loaders)

    module = importlib.import_module(tool)  # Lightning has imported its own by now in any case
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    name, waited_s = "warm-up", 0.0
    fit(None, (3, 3), lambda batches: batches[0])

    leave_original_pages_behind()
    turns, profiler = Turns(goes_first), None
    name, start = "tool" if turns.has_tool else "bare", time.perf_counter()
    if turns.has_tool:
        profiler = module.PyTorchProfiler(folder / "profile", "report")
    fit(profiler, (TRAINING_BATCHES, VALIDATION_BATCHES), take_turn)
    fit_s = time.perf_counter() - start - waited_s
    turns.hand_over()
    assert not turns.has_tool or len(list((folder / "profile").iterdir())) == 3
    (folder / f"{name}.json").write_text(json.dumps(fit_s))
    turns.end()


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    def fits_s(tool: str, index: int) -> tuple[float, ...]:
        (folder := scratch / f"{tool}-{index}").mkdir()
        command = [sys.executable, __file__, tool, folder, "second" if index % 2 else "first"]
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
        return tuple(json.loads((folder / f"{x}.json").read_text()) for x in ("bare", "tool"))

    compile_our_source()
    tools = ("stepwatch.lightning", "lightning.pytorch.profilers")
    rounds = [[fits_s(tool, index) for tool in tools] for index in range(ROUNDS)]
    bare_s = statistics.median(bare for each in rounds for bare, _ in each)
    yield Result("Lightning: a fit with no profiler", f"{bare_s:.2f} s")
    added = []
    for tool, pairs in zip(tools, zip(*rounds, strict=True), strict=True):
        middle, low, high = median_with_interval([on - off for off, on in pairs])
        added.append(middle)
        yield Result(f"  added by {tool}'s", f"{middle:.2f} s ({low:.2f} to {high:.2f})")
    yield Result(
        "  ours against theirs", f"{added[0] / added[1]:.2f}", "<= 0.2", added[0] <= added[1] / 5
    )


if __name__ == "__main__":
    _fit(sys.argv[1], Path(sys.argv[2]), goes_first=sys.argv[3] == "first")
