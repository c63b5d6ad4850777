"""The traces that the reader is measured on. As a program, records one and times torch's table."""

import gzip
import math
import os
import re
import subprocess
import sys
import time
from pathlib import Path

TARGET_BYTES = 150_000_000
_PUBLIC = Path(os.environ.get("STEPWATCH_TRACES", Path(__file__).parents[2] / "shared" / "traces"))
_COUNTING = re.compile(
    rb'((?:"ts"|"External id"|"correlation"|"id"|"Sequence number"): |ProfilerStep#)(\d+)'
)


def public_gpu_trace() -> Path | None:
    """HolisticTraceAnalysis's own test trace of two V100s under DDP, with memory events."""
    return next((_PUBLIC / "v100-ddp-memory").glob("*.json.gz"), None)


def record(path: Path, time_torch: bool) -> float:
    """Write a fresh CPU trace of the target size. Return key_averages()'s time, if asked for."""
    command = [sys.executable, __file__, path, *["time"] * time_torch]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def repeat(source: Path, times: int, out: Path) -> None:
    """One copy of the events after another, each with later times and ids of its own."""
    text = gzip.decompress(source.read_bytes()) if source.suffix == ".gz" else source.read_bytes()
    start = text.index(b"[", text.index(b'"traceEvents"')) + 1
    end = text.rindex(b"]")
    parts = _COUNTING.split(text[start:end])
    keys, numbers = parts[1::3], list(map(int, parts[2::3]))
    ranges: dict[bytes, list[int]] = {}
    for key, number in zip(keys, numbers, strict=True):
        ranges.setdefault(key, []).append(number)
    strides = {key: max(each) - min(each) + 1 for key, each in ranges.items()}
    strides[b'"ts": '] += 1000
    with out.open("wb") as file:
        file.write(text[:start])
        for copy in range(times):
            parts[2::3] = [
                b"%d" % (number + copy * strides[key])
                for key, number in zip(keys, numbers, strict=True)
            ]
            file.write(b"," * bool(copy) + b"".join(parts))
        file.write(text[end:])


def _main(path: str, time_torch: bool) -> None:
    import torch

    torch.set_num_threads(1)
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    optimizer = torch.optim.AdamW(model.parameters())

    def trace(steps: int) -> torch.profiler.profile:
        schedule = torch.profiler.schedule(wait=0, warmup=1, active=steps + 1)
        with torch.profiler.profile(record_shapes=True, schedule=schedule) as profiler:
            for _ in range(steps + 1):
                model(torch.randn(4, 8, 32)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                profiler.step()
        profiler.export_chrome_trace(path)
        return profiler

    trace(4)
    profiler = trace(math.ceil(4 * TARGET_BYTES / os.path.getsize(path)))
    start = time.perf_counter()
    if time_torch:
        profiler.key_averages().table(sort_by="self_cpu_time_total", row_limit=10)
    print(time.perf_counter() - start, flush=True)
    os._exit(0)  # freeing torch's events is slow too


if __name__ == "__main__":
    _main(sys.argv[1], len(sys.argv) > 2)
