"""Counts the instructions of a process's forks with Valgrind.

They leave out the kernel's work and cache misses, which times include.
"""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

Tool = Callable[[Path], AbstractContextManager[object]]


def output(folder: Path, *command: object) -> str:
    words = list(map(str, command))
    return subprocess.run(words, cwd=folder, stdout=subprocess.PIPE, check=True, text=True).stdout


def count_forks(folder: Path, *command: object) -> dict[str, int]:
    """The command prints its forks' process ids by name, as JSON."""
    counter = "valgrind", "--tool=cachegrind", "--cache-sim=no", "--fair-sched=yes"
    pids = json.loads(output(folder, *counter, "--log-file=%p.log", *command))
    logs = {name: (folder / f"{pid}.log").read_text() for name, pid in pids.items()}
    return {
        name: int(re.findall(r"I\s+refs:\s+([\d,]+)", log)[0].replace(",", ""))
        for name, log in logs.items()
    }


def in_fork(work: Callable[[], object], tool: Tool | None = None) -> int:
    """Return the fork's process id. It starts with the count so far."""
    if not (pid := os.fork()):
        with tool(Path(tempfile.mkdtemp(dir="."))) if tool else nullcontext():
            work()
            os._exit(0)  # before a peer's final report. stepwatch saves its last rows
    assert os.waitpid(pid, 0)[1] == 0
    return pid


def slowed_stepwatch(factor: float) -> Tool:
    """So that a step has as many ticks, samples and readings of memory as it has at full speed."""
    import stepwatch
    from stepwatch.instrument.torch.memory import watch
    from stepwatch.record import collector_thread
    from stepwatch.record.memory import follower
    from stepwatch.record.sampling import sample_rate

    collector_thread._TICK_S *= factor
    collector_thread._FIRST_GLANCE_S *= factor
    follower._SHORTEST_NS *= factor
    follower._LONGEST_NS *= factor
    watch._OVERDUE_NS *= factor
    sample_rate.SampleRate.fix = lambda self, _, fix=sample_rate.SampleRate.fix: fix(
        self, sample_rate._YOUNG_HZ / factor
    )
    return lambda out: stepwatch.profile(out, quiet=True)
