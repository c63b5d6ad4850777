"""The instructions that a tool adds to a step, counted by Valgrind, and so free of noise.

They leave out the kernel's work and cache misses, which `step_cost` and `real_step` include.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from results import Result

# The steps of a short and a long run, whose difference leaves out starting and stopping.
STEPS = {"smallest": (2000, 14000), "real": (20, 320)}
TOOLS = {"smallest": ("stepwatch", "pytscope"), "real": ("stepwatch",)}
BATCH_SIZE = 16  # for a step of about 10 ms


def _stepper(loop: str) -> Callable[[int], None]:
    import small_transformer
    import step_loop
    import torch

    def smallest(steps: int) -> None:
        for _, (x, y) in zip(range(steps), step_loop.loader, strict=False):
            step_loop.optimizer.zero_grad()
            torch.nn.functional.mse_loss(step_loop.model(x), y).backward()
            step_loop.optimizer.step()

    def real(steps: int) -> None:
        for x in torch.utils.data.DataLoader([sample] * BATCH_SIZE * steps, BATCH_SIZE):
            train_on(x)

    train_on, sample = small_transformer.trainer(layers=2), small_transformer.batch(1)[0]
    return smallest if loop == "smallest" else real


def _step_s(train: Callable[[int], None], steps: int) -> float:
    train(steps)
    start = time.perf_counter()
    train(steps)
    return (time.perf_counter() - start) / steps


def _slow_our_clock(factor: float) -> None:
    """So that a step has as many ticks and samples as it has at full speed."""
    from stepwatch.record import background, sample_rate

    background._TICK_S *= factor
    background._FIRST_GLANCE_S *= factor
    sample_rate.SampleRate.fix = lambda self, _, fix=sample_rate.SampleRate.fix: fix(
        self, sample_rate._YOUNG_HZ / factor
    )


def _run_in_forks(loop: str, tool_name: str, native_step_s: float) -> dict[str, int]:
    """Return the forks' process ids. Each starts with the count so far."""
    import step_loop

    train, pids = _stepper(loop), {}
    factor = _step_s(train, STEPS[loop][0] // 10) / native_step_s
    if tool_name == "stepwatch":
        import stepwatch

        _slow_our_clock(factor)
    for name in ("nothing", tool_name):
        for steps in STEPS[loop]:
            if not (pid := os.fork()):
                out = Path(tempfile.mkdtemp(dir="."))
                is_ours = name == "stepwatch"
                tool = (
                    stepwatch.profile(out, quiet=True) if is_ours else getattr(step_loop, name)(out)
                )
                with tool:
                    train(steps)
                    os._exit(0)  # before a peer's final report. stepwatch saves its last rows
            assert os.waitpid(pid, 0)[1] == 0
            pids[f"{name} {steps}"] = pid
    return pids


def _per_step(loop: str, tool: str, folder: Path, peers: Path) -> tuple[float, float]:
    """Without the tool, and added by it."""
    folder.mkdir()
    python = peers / "python" if tool == "pytscope" else sys.executable

    def output(*command: object) -> str:
        words = list(map(str, command))
        return subprocess.run(
            words, cwd=folder, stdout=subprocess.PIPE, check=True, text=True
        ).stdout

    native_s = output(python, __file__, loop).strip()
    counter = "valgrind", "--tool=cachegrind", "--cache-sim=no", "--fair-sched=yes"
    pids = json.loads(output(*counter, "--log-file=%p.log", python, __file__, loop, tool, native_s))

    def count(name: str, steps: int) -> int:
        log = (folder / f"{pids[f'{name} {steps}']}.log").read_text()
        return int(re.findall(r"I\s+refs:\s+([\d,]+)", log)[0].replace(",", ""))

    few, many = STEPS[loop]
    bare, watched = ((count(x, many) - count(x, few)) / (many - few) for x in ("nothing", tool))
    return bare, watched - bare


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    if not shutil.which("valgrind"):
        yield Result("Instructions", "not counted, since valgrind is not installed")
        return
    for loop, tools in TOOLS.items():
        added = {}
        for tool in tools:
            bare, added[tool] = _per_step(loop, tool, scratch / f"{loop}-{tool}", peers)
            figure = f"{added[tool]:,.0f}, or {added[tool] / bare:.2%}"
            yield Result(f"Instructions: {tool}, {loop} step", figure)
        if "pytscope" in added:
            share = added["stepwatch"] / added["pytscope"]
            yield Result("Instructions: against pytscope", f"{share:.3f}")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        print(_step_s(_stepper(sys.argv[1]), STEPS[sys.argv[1]][0]))
    else:
        print(json.dumps(_run_in_forks(sys.argv[1], sys.argv[2], float(sys.argv[3]))))
