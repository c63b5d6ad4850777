"""Checks stepwatch on a machine with a CUDA GPU. It installs nothing and needs no network.

Exits 0 if every check that ran was met, 1 if not, and 2 if this machine can't run them.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
REQUIRED = ("torch", "click", "fsspec", "jinja2", "msgspec", "numpy", "psutil", "rich")
BUDGET_S = 465


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="cases to run (default: all)")
    parser.add_argument("--rehearse", action="store_true", help="on the emulated GPU")
    parser.add_argument(
        "--budget",
        type=float,
        default=BUDGET_S,
        metavar="SECONDS",
        help="leave out what does not fit in this time (default: %(default)s)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=os.environ.get("OUT") or ROOT / "build" / "gpu",
        metavar="DIR",
        help="for the results and the archive of runs (default: $OUT, or build/gpu)",
    )
    return parser


def build_c_modules() -> None:
    """In place, if they are missing or stale. The results say which core was used."""
    with tempfile.TemporaryDirectory() as scratch:
        # Away from pyproject.toml, which an older setuptools would refuse.
        (Path(scratch) / "src").symlink_to(ROOT / "src")
        command = [sys.executable, str(ROOT / "setup.py"), "build_ext", "--build-lib", "src"]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
    if done.returncode:
        print(f"The C modules were not built:\n{done.stderr[-500:]}", file=sys.stderr)


def main() -> int:
    began = time.monotonic()
    parser = make_parser()
    args = parser.parse_args()
    if missing := [name for name in REQUIRED if not importlib.util.find_spec(name)]:
        parser.exit(2, f"{sys.executable} lacks these packages: {' '.join(missing)}\n")
    build_c_modules()
    paths = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), str(ROOT / "src")]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    sys.path[:0] = [str(ROOT / "diagnosis"), *paths]
    # Scripts run in sessions of their own, which only our clean-up reaches.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)

    # It needs the packages and the paths above.
    from gpu_checks import Unusable, check_all

    try:
        return check_all(args.names, args.rehearse, began + args.budget, args.out)
    except Unusable as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    sys.exit(main())
