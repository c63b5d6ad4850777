"""Memory over 100 windows of an endless schedule, in the training process and in its helper."""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from results import Result

WINDOWS = 100


def _train(out: str) -> list[tuple[int, int, int]]:
    import psutil
    import small_transformer

    import stepwatch

    train_on, x = small_transformer.trainer(layers=2), small_transformer.batch(8)
    process, readings = psutil.Process(), []

    def on_trace_ready(window: stepwatch.Window) -> None:
        window.key_averages().table()
        helper_bytes = sum(each.memory_info().rss for each in process.children())
        readings.append((process.memory_info().rss, helper_bytes, window.path.stat().st_size))

    schedule = stepwatch.schedule(wait=30, warmup=1, active=5)
    options = {"quiet": True, "record_shapes": True, "on_trace_ready": on_trace_ready}
    with stepwatch.profile(out, schedule=schedule, **options):
        while len(readings) < WINDOWS:
            train_on(x)
    return readings[:WINDOWS]


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    command = [sys.executable, __file__, scratch / "out"]
    readings = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    training, helper, sizes = ([x / 1e6 for x in column] for column in zip(*readings, strict=True))
    size_mb = statistics.median(sizes)
    yield Result("Window memory: one window's trace", f"{size_mb:.1f} MB")
    for name, values in {"training process": training, "helper": helper}.items():
        early, late = statistics.median(values[10:20]), statistics.median(values[-10:])
        figure = f"{late - early:+.1f} MB, to {late:.0f} MB"
        yield Result(
            f"  {name}, windows 11-20 to 91-100", figure, "< one trace", late - early < size_mb
        )


if __name__ == "__main__":
    print(json.dumps(_train(sys.argv[1])))
