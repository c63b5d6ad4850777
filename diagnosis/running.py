"""Runs one case's script under stepwatch, and leaves no process of it behind."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
from cases import HERE, Case
from reading import Run, RunFailed, observe, report_so_far
from scoring import Observation

EMULATE = (sys.executable, str(HERE.parent / "emulator" / "emulate.py"))
OFFLINE = {
    # Left alone, gloo and NCCL use the address that the host's name resolves to.
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
}
STANDSTILL_S = 45
# Reading a report takes a core from the ranks.
POLL_S = 3
# Far more than any script needs, and less than NCCL's timeout.
LIMIT_S = 400


class OutOfTime(RunFailed):
    """The command was stopped at its time limit."""


@dataclass(frozen=True)
class Started:
    name: str
    process: subprocess.Popen[bytes]
    log: Path
    deadline: float

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace").rstrip()

    def has_ended(self, within_s: float = math.inf) -> bool:
        """Raises if it failed, or if its time is up."""
        try:
            code = self.process.wait(max(0, min(within_s, self.deadline - time.monotonic())))
        except subprocess.TimeoutExpired:
            if time.monotonic() < self.deadline:
                return False
            raise OutOfTime(f"{self.name} was stopped at its time limit") from None
        if code:
            raise RunFailed(f"{self.name} exited with {code}\n{self.output[-6000:]}")
        return True


@contextlib.contextmanager
def started(
    name: str, command: Sequence[str], variables: Mapping[str, str], limit_s: float
) -> Iterator[Started]:
    with tempfile.NamedTemporaryFile(prefix="stepwatch-output-") as log:
        process = subprocess.Popen(
            command,
            env={**os.environ, **OFFLINE, **variables},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            yield Started(name, process, Path(log.name), time.monotonic() + limit_s)
        finally:
            if process.poll() is None:
                _kill_tree(process)


def _kill_tree(process: subprocess.Popen[bytes]) -> None:
    # torchrun starts each rank in a process group of its own.
    descendants = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGKILL)
    for each in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()
    psutil.wait_procs(descendants, timeout=3)


def execute(run: Run, options: Sequence[str] = (), limit_s: float = LIMIT_S) -> Observation:
    """`options` are for `stepwatch run`."""
    command = [sys.executable, "-m", "stepwatch", "run", "--quiet", "--out", str(run.folder)]
    command += [*options, *_launcher(run.case), str(run.case.script(run.suite.folder))]
    command += [*run.case.arguments, *(["--fixed"] if run.twin else [])]
    variables = dict(run.environment)
    if run.suite.emulated:
        command = [*EMULATE, *command]
        variables["EMULATED_TRUTH"] = str(run.truth_folder)
    with started(run.folder.name, command, variables, limit_s) as job:
        if run.hangs:
            _wait_for_hang(run, job)
        else:
            job.has_ended()
        return observe(run)


def _launcher(case: Case) -> list[str]:
    if case.ranks == 1:
        return []
    # This keeps all traffic on loopback, though torchrun's stores listen on every interface.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    return ["--", *torchrun, "--local-addr", "127.0.0.1", "--nproc-per-node", str(case.ranks)]


def _wait_for_hang(run: Run, job: Started) -> None:
    """Returns with the job still alive, once the report shows the hang or has had its chance."""
    steps, moved_at = 0, math.inf
    while time.monotonic() < moved_at + STANDSTILL_S:
        if job.has_ended(POLL_S):
            raise RunFailed(f"{job.name} ended, and was meant to hang")
        if report := report_so_far(run.folder):
            if any(finding["kind"] == "hang" for finding in report["findings"]):
                return
            if report["steps"]["count"] != steps:
                steps, moved_at = report["steps"]["count"], time.monotonic()
