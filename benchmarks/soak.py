"""A quarter of an hour of training, with new workers each epoch and a window every 300 steps.

An unrecorded copy takes turns with it, as in `real_step`. The run's second fifth is set against its
last. Exits 1 if anything has grown.
"""

import contextlib
import json
import mmap
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import small_transformer
import torch
from results import Result
from turns import Turns

import stepwatch

EPOCH_STEPS, BATCH, STEPS_PER_TURN = 400, 8, 4
# What may be added from the early fifth to the late one.
ALLOWED = {"memory in MB": 5, "helper's memory in MB": 5, "threads": 0, "file descriptors": 0}
ALLOWED_OVERHEAD = 0.01


class Samples(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return EPOCH_STEPS * BATCH

    def __getitem__(self, index: int) -> torch.Tensor:
        with stepwatch.span("make sample"):
            return small_transformer.batch(1)[0]


def _usage() -> tuple[float, ...]:
    process = psutil.Process()
    helpers = [x for x in process.children() if x.cmdline() != process.cmdline()]
    helper_mb = sum(each.memory_info().rss for each in helpers) / 1e6
    return process.memory_info().rss / 1e6, helper_mb, process.num_threads(), process.num_fds()


def _fifths(values: list[float]) -> tuple[float, float]:
    size = len(values) // 5
    return statistics.median(values[size : 2 * size]), statistics.median(values[-size:])


def soak(scratch: Path, seconds: float) -> Iterator[Result]:
    train_on = small_transformer.trainer(layers=2)
    loader = torch.utils.data.DataLoader(Samples(), BATCH, num_workers=2)
    deadline, is_done = time.monotonic() + seconds, mmap.mmap(-1, 1)
    turns, turn_s, usage = Turns(tool_goes_first=True), [], []
    schedule = stepwatch.schedule(wait=296, warmup=1, active=3)
    tool = stepwatch.profile(scratch / "run", quiet=True, schedule=schedule, record_shapes=True)
    with tool if turns.has_tool else contextlib.nullcontext():
        while not is_done[0]:
            for index, batch in enumerate(loader):
                if index % STEPS_PER_TURN == 0:
                    turns.wait_for_next()
                    start = time.perf_counter()
                train_on(batch)
                if (index + 1) % STEPS_PER_TURN == 0:
                    turn_s.append(time.perf_counter() - start)
            if turns.has_tool:
                usage.append(_usage())
                is_done[0] = time.monotonic() > deadline
        turns.hand_over()
    if not turns.has_tool:
        (scratch / "bare.json").write_text(json.dumps(turn_s))
    turns.end()

    report = tool.report()
    steps, windows = len(usage) * EPOCH_STEPS, report.windows.captured
    yield Result(
        "Soak: steps", f"{report.steps.count:,}", f"{steps:,}", report.steps.count == steps
    )
    yield Result("  windows", str(windows), str(steps // 300), windows == steps // 300)
    for (name, allowed), values in zip(ALLOWED.items(), zip(*usage, strict=True), strict=True):
        early, late = _fifths(list(values))
        figure = f"{early:.4g} to {late:.4g}"
        yield Result(f"  {name}", figure, f"<= +{allowed}", late - early <= allowed)
    bare_s = json.loads((scratch / "bare.json").read_text())
    early, late = _fifths([ours / bare - 1 for ours, bare in zip(turn_s, bare_s, strict=False)])
    holds = late - early <= ALLOWED_OVERHEAD
    yield Result("  the median turn is slower by", f"{early:.2%} to {late:.2%}", "<= +1%", holds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        results = list(soak(Path(folder), float(sys.argv[1]) if sys.argv[1:] else 900))
    print(*results, sep="\n")
    sys.exit(not all(result.holds for result in results))
