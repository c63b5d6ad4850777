"""What to call the collective that a stack is in, or that a call makes."""

from collections.abc import Sequence
from typing import Final

from stepwatch.analysis.stacks import Frame

GRADIENTS: Final = "the gradients' all-reduce"
BUFFERS: Final = "DDP's broadcast of buffers"
SHARDS: Final = "FSDP's gathering and scattering"
_KINDS = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter")


def collective_in(frames: Sequence[Frame]) -> str | None:
    for frame in frames:
        name = frame.function.name
        if frame.function.package == "torch" and "/fsdp/" in frame.function.file.replace("\\", "/"):
            return SHARDS
        if frame.is_torch("parallel/distributed.py") and name == "_sync_buffers":
            return BUFFERS
        if frame.is_torch("distributed/distributed_c10d.py"):
            return name.strip("_").replace("_", "-")
    return GRADIENTS if any(frame.is_torch("autograd/graph.py") for frame in frames) else None


def collective_called(method: str) -> str:
    """By the name of the process group's method, of which there are several for each."""
    if method == "_broadcast_coalesced":
        return BUFFERS
    letters = method.replace("_", "")
    return next((x for x in _KINDS if letters.startswith(x.replace("-", ""))), method.strip("_"))
