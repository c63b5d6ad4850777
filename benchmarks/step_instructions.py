"""The instructions that a tool adds to the smallest step, counted by Valgrind.

They leave out the kernel's work and cache misses, which `step_cost` includes.
"""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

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


def _slow_our_clock(factor: float) -> None:
    """So that a step has as many ticks and samples as it has at full speed."""
    from stepwatch.record import background, sample_rate

    background._TICK_S *= factor
    background._FIRST_GLANCE_S *= factor
    sample_rate.SampleRate.fix = lambda self, _, fix=sample_rate.SampleRate.fix: fix(
        self, sample_rate._YOUNG_HZ / factor
    )


def _run_in_forks(tool_name: str, native_step_s: float) -> dict[str, int]:
    """Return the forks' process ids. Each starts with the count so far."""
    import step_loop

    pids = {}
    factor = _step_s(FEW // 10) / native_step_s
    if tool_name == "stepwatch":
        import stepwatch

        _slow_our_clock(factor)
    for name in ("nothing", tool_name):
        for steps in (FEW, MANY):
            if not (pid := os.fork()):
                out = Path(tempfile.mkdtemp(dir="."))
                is_ours = name == "stepwatch"
                tool = (
                    stepwatch.profile(out, quiet=True) if is_ours else getattr(step_loop, name)(out)
                )
                with tool:
                    _train(steps)
                    os._exit(0)  # before a peer's final report. stepwatch saves its last rows
            assert os.waitpid(pid, 0)[1] == 0
            pids[f"{name} {steps}"] = pid
    return pids


def _per_step(tool: str, folder: Path, peers: Path) -> tuple[float, float]:
    """Without the tool, and added by it."""
    folder.mkdir()
    python = peers / "python" if tool == "pytscope" else sys.executable

    def output(*command: object) -> str:
        words = list(map(str, command))
        return subprocess.run(
            words, cwd=folder, stdout=subprocess.PIPE, check=True, text=True
        ).stdout

    native_s = output(python, __file__).strip()
    counter = "valgrind", "--tool=cachegrind", "--cache-sim=no", "--fair-sched=yes"
    pids = json.loads(output(*counter, "--log-file=%p.log", python, __file__, tool, native_s))

    def count(name: str, steps: int) -> int:
        log = (folder / f"{pids[f'{name} {steps}']}.log").read_text()
        return int(re.findall(r"I\s+refs:\s+([\d,]+)", log)[0].replace(",", ""))

    bare, watched = ((count(x, MANY) - count(x, FEW)) / (MANY - FEW) for x in ("nothing", tool))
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
