"""Whether a launch is part of the job whose run a folder holds: another node, or a restart."""

import os
import re

from stepwatch.record import identity
from stepwatch.store.liveness import is_alive
from stepwatch.store.records import Launch

_NODES = re.compile(r"--(?:nnodes|num[-_]machines)[= ](?!1(?::1)?(?: |$))")
_NODE_COUNTS = ("PET_NNODES", "SLURM_JOB_NUM_NODES")
_NODES_START_WITHIN_S = 1800


def has_other_nodes(command: list[str]) -> bool:
    """Or other tasks that each run the command, as under srun and mpirun."""
    by_variable = "NODE_RANK" in os.environ or any(
        os.environ.get(x, "1") != "1" for x in _NODE_COUNTS
    )
    return by_variable or bool(_NODES.search(" ".join(command)) or identity.rank_and_world_size())


def belongs_with(launch: Launch, others: list[Launch]) -> bool:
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
