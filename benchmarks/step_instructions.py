"""The instructions that a tool adds to the smallest step."""

import functools
import itertools
import json
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from instructions import count_forks, in_fork, output, slowed_stepwatch
from results import Result

FEW, MANY = 2000, 14000  # steps. The difference leaves out starting and stopping


def _train(steps: int) -> None:
    import torch
    from step_loop import loader, model, optimizer

    for x, y in itertools.islice(loader, steps):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()


def _step_s(steps: int) -> float:
    _train(steps)
    start = time.perf_counter()
    _train(steps)
    return (time.perf_counter() - start) / steps


def _run_in_forks(tool_name: str, native_step_s: float) -> dict[str, int]:
    import step_loop

    factor = _step_s(FEW // 10) / native_step_s
    tool = slowed_stepwatch(factor) if tool_name == "stepwatch" else getattr(step_loop, tool_name)
    return {
        f"{name} {steps}": in_fork(functools.partial(_train, steps), each)
        for name, each in (("bare", None), ("watched", tool))
        for steps in (FEW, MANY)
    }


def _per_step(tool: str, folder: Path, peers: Path) -> tuple[float, float]:
    """Without the tool, and added by it."""
    folder.mkdir()
    python = peers / "python" if tool == "pytscope" else sys.executable
    counts = count_forks(folder, python, __file__, tool, output(folder, python, __file__).strip())
    bare, watched = (
        (counts[f"{x} {MANY}"] - counts[f"{x} {FEW}"]) / (MANY - FEW) for x in ("bare", "watched")
    )
    return bare, watched - bare


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    if not shutil.which("valgrind"):
        yield Result("Instructions", "not counted, since valgrind is not installed")
        return
    added = {}
    for tool in ("stepwatch", "pytscope"):
        bare, added[tool] = _per_step(tool, scratch / tool, peers)
        figure = f"{added[tool]:,.0f}, or {added[tool] / bare:.2%}"
        yield Result(f"Instructions: added by {tool}", figure)
    share = added["stepwatch"] / added["pytscope"]
    yield Result("Instructions: against pytscope", f"{share:.3f}", "<= 0.125", share <= 0.125)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        print(_step_s(FEW))
    else:
        print(json.dumps(_run_in_forks(sys.argv[1], float(sys.argv[2]))))
