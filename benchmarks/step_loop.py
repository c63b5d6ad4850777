"""Times one tiny training loop with a tool on and off, in alternating blocks. Run by step_cost.py."""

import contextlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.utils.data import DataLoader

STEPS = 4000
PAIRS = 6

torch.set_num_threads(1)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
loader = DataLoader([(torch.randn(4, 8), torch.randn(4, 1))] * STEPS, batch_size=None)


def train(around_step: Callable[[], contextlib.AbstractContextManager[object]]) -> float:
    start = time.perf_counter()
    for x, y in loader:
        with around_step():
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
    return time.perf_counter() - start


def plain(out: Path) -> float:
    return train(contextlib.nullcontext)


def with_stepwatch(out: Path) -> float:
    import stepwatch

    profiler = stepwatch.profile(out, quiet=True).start()
    seconds = plain(out)
    start = time.perf_counter()
    profiler.stop()  # counted, since it works off what the background thread has not
    seconds += time.perf_counter() - start
    assert profiler.report().steps.count == STEPS
    return seconds


def with_pytscope(out: Path) -> float:
    from pytscope.auto import AutoProfiler

    profiler = AutoProfiler(str(out), model, optimizer)
    profiler.start()
    seconds = plain(out)
    profiler.finish()
    return seconds


def with_traceml(out: Path) -> float:
    """Its patches can't be removed, so they slow its baseline too, in its favour."""
    import traceml_ai

    traceml_ai.init(mode="auto")
    return train(lambda: traceml_ai.trace_step(model))


def main(tool: str, scratch: Path) -> None:
    profiled = {"stepwatch": with_stepwatch, "pytscope": with_pytscope, "traceml": with_traceml}[
        tool
    ]
    profiled(scratch / "warm-up")
    pairs = []
    for index in range(PAIRS):
        order = [plain, profiled] if index % 2 else [profiled, plain]
        seconds = {block: block(scratch / str(index)) for block in order}
        pairs.append((seconds[plain] / STEPS, seconds[profiled] / STEPS))
    (scratch / "pairs.json").write_text(json.dumps(pairs))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
