"""Runs other libraries' own tests alone and under stepwatch, and compares each test's outcome.

The tests come from the libraries' sdists, which pip fetches into .venv-others.
"""

import argparse
import collections
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

_FOLDER = Path(__file__).resolve().parents[1] / ".venv-others" / "libraries"
_STEPWATCH = [sys.executable, "-m", "stepwatch"]
_TIMEOUT_S = 1200
_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MPLBACKEND": "agg",
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    "TRANSFORMERS_OFFLINE": "1",
    "WANDB_MODE": "disabled",
}
# Many tests train from random weights, and would otherwise differ by chance.
_SEEDING_PLUGIN = """
import random, numpy, pytest, torch

@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)
"""


@dataclass(frozen=True)
class Library:
    name: str
    version: str
    requirements: tuple[str, ...]
    tests: tuple[str, ...]
    options: tuple[str, ...] = ()


# Tests are chosen by their time and by needing no network, never by whether they differ.
_LIBRARIES = (
    Library(
        "skorch",
        "1.4.0",
        ("flaky", "pandas", "safetensors", "scikit-learn", "tabulate", "tqdm"),
        (
            "skorch/tests/callbacks/test_lr_scheduler.py",
            "skorch/tests/callbacks/test_regularization.py",
            "skorch/tests/callbacks/test_training.py",
            "skorch/tests/test_classifier.py",
            "skorch/tests/test_doctor.py",
            "skorch/tests/test_net.py",
            "skorch/tests/test_regressor.py",
        ),
    ),
    Library(
        "gpytorch",
        "1.15.2",
        ("linear_operator", "scikit-learn"),
        ("test/examples",),
    ),
    Library(
        "pytorch-ignite",
        "0.5.5",
        ("matplotlib", "pandas", "pytest-timeout", "tqdm"),
        (
            "tests/ignite/engine",
            "tests/ignite/handlers/test_checkpoint.py",
            "tests/ignite/handlers/test_early_stopping.py",
            "tests/ignite/handlers/test_ema_handler.py",
            "tests/ignite/handlers/test_param_scheduler.py",
            "tests/ignite/handlers/test_terminate_on_nan.py",
        ),
        (
            # Distributed tests open servers on every interface.
            *("-m", "not distributed and not multinode_distributed"),
            # The two tests that resume a random loader take as long as all the others.
            *("-k", "not distrib and not test_resume_random_dataloader"),
        ),
    ),
)


def _fetch(library: Library) -> Path:
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "install", *library.requirements], check=True)
    folder = _FOLDER / f"{library.name}-{library.version}"
    if not any(folder.glob("*.tar.gz")):
        sdist_only = ["--no-deps", "--no-binary", library.name, "--dest", str(folder)]
        pinned = f"{library.name}=={library.version}"
        subprocess.run([*pip, "download", *sdist_only, pinned], check=True)
    return next(folder.glob("*.tar.gz"))


def _unpack(sdist: Path) -> Path:
    """Anew for each side and at the same path, since tests leave files and have paths in ids."""
    folder = sdist.parent / "source"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.unpack_archive(sdist, folder, filter="data")
    (source,) = folder.iterdir()
    (source / "seeding.py").write_text(_SEEDING_PLUGIN)
    # Or pytest would climb to this checkout's settings.
    (source / "pytest.ini").write_text("[pytest]\n")
    return source


def _outcomes(junit: Path) -> dict[str, str]:
    if not junit.exists():
        return {}
    outcomes: dict[str, str] = {}
    for case in ElementTree.parse(junit).iter("testcase"):
        tags = {child.tag for child in case}
        name = f"{case.get('classname')}::{case.get('name')}"
        # A test that fails and then fails in its teardown is listed twice.
        if tags & {"failure", "error"}:
            outcomes[name] = "failed"
        else:
            outcomes.setdefault(name, "skipped" if "skipped" in tags else "passed")
    return outcomes


def _test(library: Library, sdist: Path, side: str, *prefix: str) -> tuple[dict[str, str], int]:
    junit = sdist.parent / f"{side}.xml"
    junit.unlink(missing_ok=True)
    options = ["-p", "seeding", "--continue-on-collection-errors", f"--junitxml={junit}"]
    started = time.monotonic()
    with junit.with_suffix(".log").open("w") as log:
        pytest = subprocess.Popen(
            [*prefix, "-m", "pytest", *options, *library.options, *library.tests],
            cwd=_unpack(sdist),
            env=os.environ | _VARIABLES,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            pytest.wait(_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            print(f"  {side}: had not ended after {_TIMEOUT_S} s")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pytest.pid, signal.SIGKILL)
    status, outcomes = pytest.wait(), _outcomes(junit)
    counts = collections.Counter(outcomes.values())
    tally = ", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped"))
    print(f"  {side:9}  {tally}; exit status {status}; {time.monotonic() - started:.0f} s")
    return outcomes, status


def _recorded_steps(run: Path) -> int:
    report = subprocess.run([*_STEPWATCH, "report", str(run), "--json"], stdout=subprocess.PIPE)
    return 0 if report.returncode else int(json.loads(report.stdout)["steps"]["count"])


def _check(library: Library) -> bool:
    print(library.name, library.version, flush=True)
    sdist = _fetch(library)
    run = sdist.parent / "run"
    shutil.rmtree(run, ignore_errors=True)
    alone, status_alone = _test(library, sdist, "alone", sys.executable)
    watched, status = _test(library, sdist, "stepwatch", *_STEPWATCH, "run", "--out", str(run))
    steps = _recorded_steps(run)
    print(f"  stepwatch recorded {steps} steps")

    problems = [
        f"{name}: {alone.get(name, 'absent')} alone, {watched.get(name, 'absent')} under stepwatch"
        for name in sorted(alone | watched)
        if alone.get(name) != watched.get(name)
    ]
    if status != status_alone:
        problems.append("The exit statuses differ.")
    if "passed" not in alone.values():
        problems.append("No test passed alone, so the comparison shows nothing.")
    if not steps:
        problems.append("No step was recorded, so the comparison shows nothing.")
    for problem in problems:
        print(" ", problem)
    print(f"  The logs are in {sdist.parent}" if problems else "  No test differs.", flush=True)
    return not problems


def main() -> int:
    libraries = {library.name: library for library in _LIBRARIES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(libraries)}; default: all")
    names = parser.parse_args().names or list(libraries)
    if unknown := set(names) - set(libraries):
        parser.error(f"no such library: {', '.join(sorted(unknown))}")
    differing = [name for name in names if not _check(libraries[name])]
    return 1 if differing else 0


if __name__ == "__main__":
    sys.exit(main())
