"""What this process is: its rank, and whether it is a loader's worker."""

import os
import sys

from stepwatch.record.threads import is_own_thread
from stepwatch.system.unpatched import getpid

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_SIZE_VARIABLES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")

_remembered: tuple[int, int] | None = None
_remembered_in, _first_process = 0, getpid()


def remember(rank: tuple[int, int] | None) -> None:
    """Keep the rank and world size, since the group may be destroyed before the first write."""
    global _remembered, _remembered_in
    _remembered, _remembered_in = rank, getpid()


def is_in_a_group() -> bool:
    """Whether this process, and not one that it was forked from, has joined a process group."""
    return bool(_remembered) and _remembered_in == getpid()


def is_helper() -> bool:
    """Whether it is a fork, or was started by multiprocessing."""
    processes = sys.modules.get("multiprocessing.process")
    return getpid() != _first_process or bool(processes and processes.parent_process())


def is_script() -> bool:
    """Whether the program is the user's own, and no launcher, nor a helper that is starting."""
    program = "".join(sys.argv[:1])
    is_own = program == "-c" or (program.endswith(".py") and "-packages" not in program)
    return is_own and not may_be_helper()


def may_be_helper() -> bool:
    """Whether it is one, or is importing the script on its way to becoming one."""
    processes = sys.modules.get("multiprocessing.process")
    return is_helper() or bool(processes and hasattr(processes.current_process(), "_inheriting"))


def attempt() -> int:
    """How often a launcher has restarted the job."""
    counts = (
        os.environ.get(name, "") for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
    )
    return sum(int(each) for each in counts if each.isdecimal())


def rank_and_world_size() -> tuple[int, int] | None:
    """The rank and world size, or None unless this process is known to be one of several ranks."""
    # Tests replace torch's functions, and our threads have been told of any group.
    distributed = None if is_own_thread() else sys.modules.get("torch.distributed")
    try:
        if distributed and distributed.is_initialized() and distributed.get_world_size() > 1:
            return int(distributed.get_rank()), int(distributed.get_world_size())
    except (AttributeError, RuntimeError, ValueError):
        pass  # still being imported, built without it, or being shut down on another thread
    if _remembered:
        return _remembered
    for rank_name, size_name in zip(_RANK_VARIABLES, _SIZE_VARIABLES, strict=True):
        rank = os.environ.get(rank_name, "")
        size = rank and os.environ.get(size_name, "")
        if rank.isdecimal() and size.isdecimal() and int(size) > 1:
            return int(rank), int(size)
    return None


def is_rank_0() -> bool:
    """Whether it is the first of several ranks, or alone."""
    return not (rank_and_world_size() or (0, 1))[0]


def is_loader_worker() -> bool:
    worker = sys.modules.get("torch.utils.data._utils.worker")
    return getattr(worker, "_worker_info", None) is not None


def library_versions() -> dict[str, str]:
    """The versions of Python, and of the training libraries that the script has imported."""
    versions = {"python": sys.version.split()[0]}
    for name in ("torch", "lightning", "pytorch_lightning", "transformers"):
        if version := getattr(sys.modules.get(name), "__dict__", {}).get("__version__"):
            versions[name] = str.__str__(version)
    return versions
