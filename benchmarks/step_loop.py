"""Times one tiny training loop with a tool and without it. Run by step_cost.py.

A shared machine drifts by far more than a tool adds. So the process forks, and the two copies
take turns on one core, a few milliseconds each. Only one has the tool. Their CPU times
are compared, which counts the tool's background threads too.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from turns import Turns, leave_original_pages_behind, save_half

STEPS_PER_TURN = 20
TURNS_PER_BLOCK = 150  # over a second, to take in work that is done by the clock
BLOCKS = 5  # after one to warm up
STEPS = STEPS_PER_TURN * TURNS_PER_BLOCK * (BLOCKS + 1)

AroundStep = Callable[[], contextlib.AbstractContextManager[object]]

torch.set_num_threads(1)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
loader = DataLoader([(torch.randn(8), torch.randn(1))] * 2 * STEPS, batch_size=2)


def sampler_clocks() -> list[int]:
    """Linux's CPU clock of the stack sampler's thread, if there is one."""
    clocks = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if (task / "comm").read_text().strip() == "stepwatch-stack":
                clocks.append(~int(task.name) << 3 | 6)
    return clocks


def cpu_s(samplers: list[int]) -> float:
    """The stack sampler runs through both copies' turns, so half of its time is for our steps."""
    return time.process_time() - sum(map(time.clock_gettime, samplers)) / 2


def train(around_step: AroundStep, wait_for_turn: Callable[[], None]) -> list[float]:
    """Return the CPU time per step of each block."""
    clock, samplers = [], []
    for step, (x, y) in enumerate(loader, 1):
        with around_step():
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
        if step % STEPS_PER_TURN == 0:
            wait_for_turn()
            if step % (STEPS_PER_TURN * TURNS_PER_BLOCK) == 0:
                samplers = samplers if clock else sampler_clocks()
                clock.append(cpu_s(samplers))
    return [(clock[i + 1] - clock[i]) / (STEPS_PER_TURN * TURNS_PER_BLOCK) for i in range(BLOCKS)]


@contextlib.contextmanager
def nothing(out: Path, steps: int = STEPS) -> Iterator[AroundStep]:
    yield contextlib.nullcontext


@contextlib.contextmanager
def stepwatch(out: Path, steps: int = STEPS) -> Iterator[AroundStep]:
    import stepwatch

    with stepwatch.profile(out, quiet=True) as profiler:
        yield contextlib.nullcontext
    assert profiler.report().steps.count == steps


@contextlib.contextmanager
def pytscope(out: Path, steps: int = STEPS) -> Iterator[AroundStep]:
    from pytscope.auto import AutoProfiler

    profiler = AutoProfiler(str(out), model, optimizer)
    profiler.start()
    yield contextlib.nullcontext
    profiler.finish()


@contextlib.contextmanager
def traceml(out: Path, steps: int = STEPS) -> Iterator[AroundStep]:
    """Its aggregator is a process of its own, and is not counted."""
    import traceml_ai

    traceml_ai.init(mode="auto")
    yield lambda: traceml_ai.trace_step(model)


def main(tool_name: str, scratch: Path, goes_first: bool) -> None:
    tool = {each.__name__: each for each in (nothing, stepwatch, pytscope, traceml)}[tool_name]
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    # Both copies have started the tool once, so that their heaps differ by its per-step work only.
    if tool is not traceml:
        with tool(scratch / "warm-up", steps=0):
            pass
        time.sleep(0.3)
    if tool is not traceml:  # it has threads already, which a fork would leave behind
        leave_original_pages_behind()
    turns = Turns(goes_first)
    for index, has_tool in enumerate(turns.roles(swaps=tool is not traceml)):  # it can't be stopped
        with (tool if has_tool else nothing)(scratch / f"out-{index}") as around_step:
            save_half(scratch, has_tool, train(around_step, turns.wait_for_next))
            turns.wait_for_next()
        turns.wait_for_next()  # so that no run ages while the other copy makes its report
    turns.hand_over()
    turns.end()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), goes_first=sys.argv[3] == "first")
