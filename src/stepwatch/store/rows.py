"""The fixed-size rows that hold every step. Recording packs them; analysis reads columns."""

import struct
from collections.abc import Iterator
from typing import Any, Final

PHASES: Final = (
    "data",
    "forward",
    "backward",
    "optimizer",
    "sync",
    "validation",
    "checkpoint",
    "compile",
    "gc",
    "hooks",
    "other",
    "rollout",
    "environment",
)
PHASES_IN_FORMAT_1: Final = 11
DATA, FORWARD, BACKWARD, OPTIMIZER, SYNC, VALIDATION, CHECKPOINT, COMPILE, GC, HOOKS, OTHER = range(
    PHASES_IN_FORMAT_1
)
ROLLOUT, ENVIRONMENT = range(PHASES_IN_FORMAT_1, len(PHASES))
END_OF_TIME_NS: Final = 2**62  # later than any time in a run, with room left to add to it


class RowFlag:
    """What a row is, and what was seen in it. Plain ints, since enums are slow to combine."""

    STEP: Final = 1 << 0
    EVALUATION: Final = 1 << 1  # batches that were not trained on
    LEAD: Final = 1 << 2  # set-up, up to the first sign of a loop
    TRAINED: Final = 1 << 3  # a backward pass or an optimizer ran
    UPDATED: Final = 1 << 4
    FETCHED: Final = 1 << 5
    MARKED: Final = 1 << 6  # ends with a call of step()
    NO_GRAD: Final = 1 << 7  # fetched with gradients off
    EVAL_MODE: Final = 1 << 8  # fetched after a call of Module.eval()
    ABANDONED: Final = 1 << 9  # the loop left its loader at this batch, perhaps without using it
    UNBOUNDED: Final = 1 << 10  # an evaluation that nothing but the end of recording ended
    SEVERAL_ROUNDS: Final = 1 << 11  # more than one forward and backward pass
    SEVERAL_UPDATES: Final = 1 << 12  # one optimizer stepped more than once
    SHARED_FETCH: Final = 1 << 13  # fetched ahead with others; the fetch time is split evenly
    NO_ROUND: Final = 1 << 14  # a step with no backward pass of its own
    EVALUATED_MID_STEP: Final = 1 << 15  # eval() and train() were called between fetch and backward
    OTHER_BATCH_USED: Final = 1 << 16  # another loader's batch was worked on before its fetch
    GUIDED: Final = 1 << 17  # a trainer said where its edges and phases are
    ROLLED_OUT: Final = 1 << 18  # an environment was stepped, or `generate` was called
    REQUEST: Final = 1 << 19  # begins with a call of the model, before any fetch or training
    NEW_BLOCK: Final = 1 << 20  # and a `no_grad` block was entered just before that call
    DIFFERENTIATED: Final = 1 << 21  # a request with a call of `torch.autograd.grad`


# 32-bit floats keep seven digits, at any duration.
ROW: Final = struct.Struct(f"<q{len(PHASES)}fIII")
ROW_COLUMNS: Final = [
    ("start_ns", "<i8"),
    ("phase_ns", "<f4", (len(PHASES),)),
    ("samples", "<u4"),  # 0 where the batch size was not seen
    ("batches", "<u4"),
    ("flags", "<u4"),
]


class SliceFlag:
    """What was seen in a slice of the device's timeline."""

    QUEUES_NOTHING: Final = 1 << 0  # a collection, or a fetch that left the device no work
    QUEUE_WAS_FULL: Final = 1 << 1  # the host had to wait for room to mark its end
    IN_BACKWARD: Final = 1 << 2  # a wait for other ranks that ends a backward pass


# The time between two edges of phases, on the host and on the device.
DEVICE_SLICE: Final = struct.Struct("<q3fBB")
DEVICE_SLICE_COLUMNS: Final = [
    ("start_ns", "<i8"),  # on the host
    ("host_ns", "<f4"),
    ("backlog_ns", "<f4"),  # how much later the device reached the start
    ("device_ns", "<f4"),
    ("phase", "u1"),
    ("flags", "u1"),
]

# Early releases stored these in place of slices.
DEVICE_ROW_COLUMNS: Final = [
    ("start_ns", "<i8"),
    ("weight", "<f4"),  # how many steps it stands for; 0 for a stretch that is always timed
    ("phase_ns", "<f4", (PHASES_IN_FORMAT_1,)),
    ("idle_ns", "<f4", (2,)),  # in data and in gc, the phases that queue no work
    ("host_ns", "<f4", (2,)),  # the host's time in those two
]
HOST_ONLY_PHASES: Final = (DATA, GC)

SLICE: Final = struct.Struct("<Bf")  # of an excerpt: a phase, and its nanoseconds
SPAN_CALL: Final = struct.Struct("<qqiH")  # start, end, thread, and the index of its name


def unpack_rows(layout: struct.Struct, packed: bytes) -> Iterator[tuple[Any, ...]]:
    """The rows in some bytes. A last one that is cut short is left out."""
    return layout.iter_unpack(packed[: len(packed) // layout.size * layout.size])
