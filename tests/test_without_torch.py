"""Recording with no torch, and with none of the calls that only POSIX or Linux has."""

import json

import pytest

LOOP = """
import sys, time, stepwatch
def read_shards():
    for index in range(40):
        time.sleep(0.02)
        yield index
for index in stepwatch.iterate(read_shards()):
    with stepwatch.span("work"):
        sum(range(1000))
    stepwatch.step()
assert "torch" not in sys.modules
"""
# Simulated: what Windows lacks is taken away, once the libraries that we use have loaded.
NO_POSIX = """
import os, signal, sys, time
import asyncio, click, concurrent.futures, fsspec, jinja2, numpy, psutil, rich.console, subprocess
taken = {
    os: "fork register_at_fork getpgid getpgrp getuid geteuid killpg setsid sched_getaffinity "
    "uname sysconf statvfs getloadavg nice pread O_NONBLOCK O_CLOEXEC O_NOFOLLOW wait",
    signal: "SIGKILL SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGALRM SIGPIPE SIGCHLD SIGRTMIN SIGRTMAX "
    "alarm setitimer pthread_sigmask pthread_kill",
    time: "clock_gettime clock_gettime_ns pthread_getcpuclockid",
}
for module, names in taken.items():
    for name in names.split():
        delattr(module, name)
native = [f"stepwatch.record.native.{name}" for name in ("_signals", "_stacks")]
for name in ["fcntl", "resource", "pwd", "termios", *native]:
    sys.modules[name] = None
import stepwatch
with stepwatch.profile("out", functions="work"):
    exec(compile(open("train.py").read(), "train.py", "exec"), {})
"""


def check(workspace, done):
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    report = json.loads(workspace.stepwatch("report", "out", "--json").stdout)
    finding = report["findings"][0]
    assert (report["status"], report["steps"]["count"]) == ("complete", 40)
    assert (finding["kind"], finding["where"]["function"]) == ("input", "read_shards")
    assert [(each["name"], each["calls"]) for each in report["spans"]] == [("work", 40)]
    assert len(report["function_profiles"]) == 1
    return report


@pytest.mark.parametrize("core", ["c", "python"])
def test_a_loop_is_recorded_and_sampled(workspace, core):
    done = workspace.run("--functions", "work", workspace.write(LOOP), STEPWATCH_CORE=core)
    assert check(workspace, done)["run"]["core"] == core
    assert ("compiler" in done.stderr) == (core == "python")
    assert "read_shards" in (workspace.out / "report.html").read_text()


@pytest.mark.parametrize("core", ["c", "python"])
def test_nothing_needs_posix(workspace, core):
    workspace.write(LOOP)
    script = workspace.write(NO_POSIX, name="elsewhere.py")
    check(workspace, workspace.python(script, STEPWATCH_CORE=core))
