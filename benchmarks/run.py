"""Runs the benchmarks and prints each figure beside its target. Exits 1 if one is missed."""

import argparse
import importlib
import platform
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

BENCHMARKS = (
    "sample_accuracy",
    "span_cost",
    "step_cost",
    "real_step",
    "rl_overhead",
    "step_instructions",
    "real_instructions",
    "fixed_cost",
    "child_cost",
    "long_run",
    "demo_advice",
    "trace_table",
    "trace_gpu",
    "trace_scale",
    "census_cost",
    "holder_search",
    "window_stall",
    "after_window",
    "window_memory",
    "lightning_batch",
    "lightning_operators",
    "many_ranks",
    "large_pages",
    "compare_gate",
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the peers' venv's bin folder")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}")
    options = parser.parse_args()
    print(f"Python {platform.python_version()}, torch {version('torch')}, {platform.machine()}")
    missed = False
    for name in options.names or BENCHMARKS:
        with tempfile.TemporaryDirectory() as scratch:
            benchmark = importlib.import_module(name)
            for result in benchmark.measure(Path(scratch), options.peers.absolute()):
                print(result, flush=True)
                missed |= result.holds is False
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
