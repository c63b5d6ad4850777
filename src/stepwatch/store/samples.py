"""Stack samples as fixed-size rows, and the tree of frames that they point into."""

import struct
from typing import Final

NO_PHASE: Final = 255  # of a thread that runs no loop
NO_THREAD: Final = -1

# Methods of tensors that move them between host and device, and those that wait for a result.
COPYING_CALLS: Final = frozenset({"to", "cuda", "cpu", "copy_", "tensor", "as_tensor"})
READING_CALLS: Final = frozenset(
    {"item", "tolist", "synchronize", "empty_cache", "equal", "allclose"}
    | {"nonzero", "argwhere", "masked_select", "unique", "bincount", "repeat_interleave"}
)


class State:
    """What a thread was doing at the moment of a sample."""

    RUNNING: Final = 1 << 0
    BLOCKED: Final = 1 << 1  # neither is set where that can't be told
    GIL_HELD: Final = 1 << 2  # by any thread


class Trait:
    """What a function's code shows about it, as bits of `Function.traits`."""

    GENERATOR: Final = 1 << 0
    SEES_TORCH: Final = 1 << 1  # its module has imported torch, or something from it
    NUMPY_ONLY: Final = 1 << 2  # it names numpy, and not torch
    NO_GRAD: Final = 1 << 3  # it names no_grad or inference_mode
    SAVES_STATE: Final = 1 << 4  # it names state_dict, and a way to write


SAMPLE: Final = struct.Struct("<qfIiHHBB")
SAMPLE_COLUMNS: Final = [
    ("time_ns", "<i8"),
    ("weight_ns", "<f4"),  # the time that it stands for
    ("stack", "<u4"),  # the node of its innermost frame
    ("thread", "<i4"),  # as in `Rows`. Samples of NO_THREAD are merged over an interval
    ("thread_name", "<u2"),
    ("span", "<u2"),  # the innermost open one. Names count from 1, and 0 is none
    ("phase", "u1"),
    ("state", "u1"),
]

# Nodes count from 1, and 0 is the root.
NODE: Final = struct.Struct("<IIIH")  # parent, function, line, and the name of what it calls
