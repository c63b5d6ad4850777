"""How long training stalls from a window's end to its table, against torch.profiler.

The stall is the step() call that ends the window, and then all the time in which the training
thread does not run, until the handler has its table.
"""

import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from results import Result

ROUNDS, WAIT, ACTIVE = 7, 5, 10
TARGETS = {False: 8, True: 5}  # by record_shapes


def _stall_s(tool: str, record_shapes: bool, out: str) -> float:
    import small_transformer
    import torch

    import stepwatch

    train_on, x = small_transformer.trainer(layers=6), small_transformer.batch(8)
    has_table = threading.Event()

    def on_trace_ready(window) -> None:
        assert "aten::" in window.key_averages().table(sort_by="self_cpu_time_total", row_limit=20)
        has_table.set()

    module, options = (
        (stepwatch, {"out": out, "quiet": True}) if tool == "ours" else (torch.profiler, {})
    )
    schedule = module.schedule(wait=WAIT, warmup=1, active=ACTIVE, repeat=1)
    with module.profile(
        schedule=schedule, on_trace_ready=on_trace_ready, record_shapes=record_shapes, **options
    ) as profiler:
        for _ in range(WAIT + 1 + ACTIVE):
            train_on(x)
            window_end = time.perf_counter()
            profiler.step()
        resumed, cpu_s = time.perf_counter(), time.thread_time()
        while not has_table.is_set():
            train_on(x)
            profiler.step()
        not_running_s = time.perf_counter() - resumed - (time.thread_time() - cpu_s)
    return resumed - window_end + not_running_s


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    def stall_s(tool: str, shapes: bool, index: int) -> float:
        command = [sys.executable, __file__, tool, str(shapes), scratch / f"{shapes}-{index}"]
        return float(subprocess.run(command, capture_output=True, check=True).stdout)

    for shapes, target in TARGETS.items():
        rounds = [[stall_s(x, shapes, index) for x in ("ours", "torch")] for index in range(ROUNDS)]
        ours_s, theirs_s = map(statistics.median, zip(*rounds, strict=True))
        ratios = sorted(theirs / ours for ours, theirs in rounds)
        ratio, name = statistics.median(ratios), "Window stall" + ", with shapes" * shapes
        yield Result(name, f"{ours_s:.2f} s, torch {theirs_s:.2f} s")
        figure = f"1/{ratio:.1f} ({ratios[0]:.1f} to {ratios[-1]:.1f})"
        yield Result("  against torch.profiler", figure, f"<= 1/{target}", ratio >= target)


if __name__ == "__main__":
    print(_stall_s(sys.argv[1], sys.argv[2] == "True", sys.argv[3]))
