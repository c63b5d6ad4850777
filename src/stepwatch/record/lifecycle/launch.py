"""Starts a run: describes its command, versions and git commit, and claims its folder."""

import functools
import os
import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from stepwatch.record import identity
from stepwatch.record.identity import library_versions
from stepwatch.store.folder import claim
from stepwatch.store.liveness import is_alive, this_process
from stepwatch.store.records import FORMAT_VERSION, Launch, Settings, storable
from stepwatch.system.locations import is_url
from stepwatch.system.package import __version__
from stepwatch.system.secrets import mask_arguments

if TYPE_CHECKING:
    from stepwatch.record.lifecycle.upload import Upload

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
_GIT_TIMEOUT_S = 2  # so that a slow file system can't hold up the start
_NODES = re.compile(r"--(?:nnodes|num[-_]machines)[= ](?!1(?::1)?(?: |$))")
_NODE_COUNTS = ("PET_NNODES", "SLURM_JOB_NUM_NODES")
_NODES_START_WITHIN_S = 1800  # another host's unended launch that is older is of an earlier job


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
    """The commit of the repository that holds the script, or else of the working directory's."""
    for folder in dict.fromkeys([os.path.dirname(script or "") or ".", "."]):
        try:
            answer = subprocess.run(
                ["git", "-C", folder, "rev-parse", "HEAD"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_GIT_TIMEOUT_S,
                check=False,
            )
        except (OSError, subprocess.SubprocessError):
            return None
        if re.fullmatch(rb"[0-9a-f]{40,64}\s*", answer.stdout):
            return answer.stdout.decode().strip()
    return None


def has_other_nodes(command: list[str]) -> bool:
    """Whether the command also runs on other nodes, or as other tasks of srun or mpirun."""
    by_variable = "NODE_RANK" in os.environ or any(
        os.environ.get(x, "1") != "1" for x in _NODE_COUNTS
    )
    return by_variable or bool(_NODES.search(" ".join(command)) or identity.rank_and_world_size())


def claim_folder(
    out: str | None, launch: Launch, label: str, warn: Callable[[str], None]
) -> tuple[Path, "Upload | None"]:
    """Write the launch file, and return it. For a URL it is in a local folder, to be uploaded."""
    upload = None
    if out and is_url(out):
        from stepwatch.record.lifecycle.upload import Upload  # which loads tempfile and shutil

        upload = Upload(out, warn)
    rank = identity.rank_and_world_size() if launch.in_process else None
    is_in_own_job = launch.in_process and launch.job and not identity.attempt()
    joins = None if is_in_own_job else functools.partial(belongs_with, launch)
    folder, shown = (upload.folder, upload.shown) if upload else (out, None)
    return claim(folder, launch, label, rank, joins, shown), upload


def belongs_with(launch: Launch, others: list[Launch]) -> bool:
    """Whether a launch is of the same job as those in a folder: a restart, or another node."""
    if identity.attempt():
        return True
    running = [x for x in others if not x.end and is_alive(x.owner) is not False]
    if launch.in_process:  # ranks have a file each, so this one's is an earlier run's
        return False
    return any(
        (x.job and launch.job)
        or (
            x.owner.host != launch.owner.host
            and launch.started_at - x.started_at < _NODES_START_WITHIN_S
        )
        for x in running
    )
