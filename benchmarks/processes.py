"""A whole command's wall time and peak memory."""

import compileall
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import stepwatch

# A child starts with its parent's peak memory, so a small process stands between the two.
_WATCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Cost(NamedTuple):
    wall_s: float
    peak_mb: float


def cost_of(*command: str | Path) -> Cost:
    done = subprocess.run(
        [sys.executable, "-c", _WATCHER, *command], capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    wall_s, peak_kib = map(float, done.stdout.split())
    return Cost(wall_s, peak_kib * 1024 / 1e6)


def compile_our_source() -> None:
    """pip compiles what it installs, the peers included, but not an editable install."""
    compileall.compile_dir(Path(stepwatch.__file__).parent, quiet=1)


def cost_of_report(trace: Path) -> Cost:
    compile_our_source()
    return cost_of(sys.executable, "-m", "stepwatch", "report", trace)
