"""Describes a run as it starts: command line, versions, host and git commit."""

import os
import re
import subprocess
import time

from stepwatch._secrets import mask_arguments
from stepwatch._version import __version__
from stepwatch.record.identity import library_versions
from stepwatch.store.liveness import this_process
from stepwatch.store.records import FORMAT_VERSION, Launch, Settings, storable

# The only variables that are stored.
HARMLESS_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_LAUNCH_BLOCKING",
    "MKL_NUM_THREADS",
    "OMP_NUM_THREADS",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "SLURM_JOB_ID",
)


def describe_launch(
    command: list[str], script: str | None, settings: Settings, *, in_process: bool, job: str = ""
) -> Launch:
    try:
        directory = os.getcwd()
    except OSError:
        directory = ""
    return Launch(
        format=FORMAT_VERSION,
        started_at=time.time(),
        command=[storable(argument) for argument in mask_arguments(command)],
        directory=storable(directory),
        owner=this_process(),
        versions={"stepwatch": __version__, **library_versions()},
        git_commit=_git_commit(script),
        environment={
            name: storable(value)
            for name in HARMLESS_VARIABLES
            if (value := os.environ.get(name)) is not None
        },
        in_process=in_process,
        settings=settings,
        job=job,
    )


def _git_commit(script: str | None) -> str | None:
    """Of the repository that holds the script, or else the working directory."""
    for folder in dict.fromkeys([os.path.dirname(script or "") or ".", "."]):
        try:
            answer = subprocess.run(
                ["git", "-C", folder, "rev-parse", "HEAD"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=2,
                check=False,
            )
        except (OSError, subprocess.SubprocessError):
            return None
        if re.fullmatch(rb"[0-9a-f]{40,64}\s*", answer.stdout):
            return answer.stdout.decode().strip()
    return None
