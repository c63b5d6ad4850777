"""The quick part of the differential suite: the known harms, and the scripts that need no torch."""

import runpy
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the runner needs Linux")

RUNNER = str(Path(__file__).parents[1] / "differential" / "run.py")
runner = runpy.run_path(RUNNER)
QUICK = [
    script
    for script in runner["all_scripts"]()
    if script.get("group") == "known" or not ("torch" in script.modules or script.get("limit"))
]

# It tells the sides apart by the variable that stepwatch sets.
TWO_FACED = """
import os, subprocess, sys
if "STEPWATCH_RUNS" not in os.environ:
    print("weights 1")
    sys.exit()
print("weights 2")
print("a complaint", "stepwatch: a warning", sep="\\n", file=sys.stderr)
print("stray", subprocess.Popen(["sleep", "100"], start_new_session=True).pid)
sys.exit(3)
"""


def compare(*arguments):
    return subprocess.run([sys.executable, RUNNER, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("script", QUICK, ids=lambda script: script.name)
@pytest.mark.process
def test_a_script_ends_as_it_does_alone(script):
    if absent := runner["missing"](script):
        pytest.skip(f"needs {', '.join(absent)}")
    # Each worker of torch 2.4 takes over half a second to start.
    done = compare("--timeout", "300", script.name)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{script.name}: 0 of 1 differ" in done.stdout


@pytest.mark.process
def test_the_runner_reports_each_kind_of_difference(tmp_path):
    (tmp_path / "two_faced.py").write_text("# report: complete" + TWO_FACED)
    (tmp_path / "fails_alone.py").write_text("raise SystemExit(5)")
    done = compare(tmp_path / "two_faced.py", tmp_path / "fails_alone.py")
    assert done.returncode == 1
    for expected in (
        "two_faced: 1 of 1 differ",
        "exit status: 0 alone, 3 under stepwatch",
        "processes left behind: 0 alone",
        "-weights 1",
        "+weights 2",
        "+a complaint",
        "warnings: 1, where 0 were expected",
        "stepwatch: a warning",
        "stepwatch report says failed, not complete",
        "fails_alone: exit status alone: 5, not 0",
    ):
        assert expected in done.stdout
    stray = int(done.stdout.partition("+stray ")[2].split()[0])
    assert not psutil.pid_exists(stray) or psutil.Process(stray).status() == psutil.STATUS_ZOMBIE
