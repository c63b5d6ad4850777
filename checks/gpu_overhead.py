"""A GPU step's time under stepwatch and under torch.profiler, as ratios to no profiler."""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import torch
from torch.profiler import ProfilerActivity

import stepwatch

Tool = Callable[[], contextlib.AbstractContextManager[object]]

ROUNDS = 5
TURN_S = 0.6
# torch.profiler takes longer over its events than they took to happen.
PROFILER_TURN_S = 0.15


class Workload:
    def __init__(self, width: int, depth: int, batch_size: int) -> None:
        with torch.device("cuda"):
            layers = (torch.nn.Linear(width, width) for _ in range(depth))
            self.model = torch.nn.Sequential(*layers)
            self.batch = torch.randn(batch_size, width)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6)
        self.time_steps(3)
        self.step_s = self.time_steps(10)

    def time_steps(self, count: int) -> float:
        """Seconds a step, with the device's work done."""
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            self.optimizer.zero_grad()
            self.model(self.batch).square().mean().backward()
            self.optimizer.step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    def turn(self, tool: Tool, seconds: float) -> float:
        """Starting and stopping the tool are not timed."""
        with tool():
            self.time_steps(2)
            return self.time_steps(max(3, round(seconds / self.step_s)))

    def ratios(self, tool: Tool, seconds: float) -> list[float]:
        """Each turn with the tool is set against the mean of the bare turns on either side."""
        bare, ratios = [self.turn(contextlib.nullcontext, seconds)], []
        for _ in range(ROUNDS):
            with_tool = self.turn(tool, seconds)
            bare.append(self.turn(contextlib.nullcontext, seconds))
            ratios.append(2 * with_tool / (bare[-2] + bare[-1]))
        return ratios


@contextlib.contextmanager
def under_stepwatch() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as scratch:
        with stepwatch.profile(Path(scratch) / "run", quiet=True) as profiler:
            yield
        if not profiler.report().steps.count:
            raise RuntimeError("stepwatch recorded no step, so its cost was not measured")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host-only", action="store_true", help="where there is no CUPTI")
    activities = [ProfilerActivity.CPU]
    activities += [] if parser.parse_args().host_only else [ProfilerActivity.CUDA]
    workloads = {"launch-bound": Workload(128, 48, 16), "device-bound": Workload(4096, 4, 512)}
    # torch.profiler is last because CUPTI stays attached. That slows its bare turns too, so its
    # ratio leaves out what it costs once it is off.
    tools: list[tuple[str, Tool, float]] = [
        ("stepwatch", under_stepwatch, TURN_S),
        ("torch.profiler", lambda: torch.profiler.profile(activities=activities), PROFILER_TURN_S),
    ]
    for tool_name, tool, seconds in tools:
        for name, workload in workloads.items():
            ratios = workload.ratios(tool, seconds)
            print(
                f"overhead of {tool_name} on a {name} step of {workload.step_s * 1e3:.1f} ms: "
                f"{median(ratios):.3f} times ({min(ratios):.3f} to {max(ratios):.3f} "
                f"in {ROUNDS} rounds)",
                flush=True,
            )


if __name__ == "__main__":
    main()
