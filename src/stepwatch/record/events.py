"""The events that hooks log and that steps are made from."""

import struct
from typing import Final

EVENT: Final = struct.Struct("=qqii")  # time_ns, detail, code, thread


class Event:
    """A call logs its code when it begins, and its code plus one when it ends."""

    ITERATE: Final = 0  # details: the loader's id, then the iterator's
    FETCH: Final = 2  # details: the iterator's id, then the batch, as below
    BACKWARD: Final = 4
    GRAD: Final = 6  # torch.autograd.grad: backward time that need not be training
    OPTIMIZER: Final = 8  # detail: the optimizer's id
    SCALER: Final = 10  # GradScaler.step, which may skip the optimizer; the same detail
    STOP_WORKERS: Final = 12
    CLOSURE: Final = 14
    CHECKPOINT: Final = 16
    COMPILE: Final = 18
    GC: Final = 20  # detail: the generation
    STALL: Final = 22  # our own work at the edge of a window

    # These have no duration.
    STEP: Final = 32
    SETUP: Final = 33  # an optimizer was built
    EVAL_MODE: Final = 34
    TRAIN_MODE: Final = 35
    BATCH_SIZE: Final = 36  # detail: twice the loader's batch size, plus 1 if all are that size
    DROPPED: Final = 37  # detail: the id of an iterator that no longer exists


FIRST_INSTANT: Final = Event.STEP
CODE_COUNT: Final = Event.DROPPED + 1

ALL_THREADS: Final = -1  # the thread of a collection, which stops them all
RAISED: Final = -1  # the detail of a call that ended in an exception

UNKNOWN_SIZE: Final = -2  # the detail of BATCH_SIZE for a loader that does not state one

# The detail of a fetch that gave a batch.
BATCH_NO_GRAD: Final = 1
BATCH_ON_DEVICE: Final = 2  # only looked at while edges are watched
BATCH_SIZE_SHIFT: Final = 2


def bits(*codes: int) -> int:
    return sum(1 << code for code in set(codes))
