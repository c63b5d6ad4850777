"""The events that hooks log and that steps are made from."""

import struct
from typing import Final

from stepwatch.store import rows

EVENT: Final = struct.Struct("=qqii")  # time_ns, detail, code, thread
CODE_AT: Final = EVENT.pack(0, 0, 1, 0).index(1)  # the byte of an event that holds its code


class Event:
    """The codes of events. A call logs one when it begins, and its `_END` when it ends."""

    ITERATE: Final = 0  # details: the loader's id, then the iterator's
    ITERATE_END: Final = 1
    FETCH: Final = 2  # details: the iterator's id, then the batch, as below
    FETCH_END: Final = 3
    BACKWARD: Final = 4
    BACKWARD_END: Final = 5
    GRAD: Final = 6  # torch.autograd.grad: backward time that need not be training
    GRAD_END: Final = 7
    OPTIMIZER: Final = 8  # detail: the optimizer's id
    OPTIMIZER_END: Final = 9
    SCALER: Final = 10  # GradScaler.step, which may skip the optimizer; the same detail
    SCALER_END: Final = 11
    STOP_WORKERS: Final = 12
    STOP_WORKERS_END: Final = 13
    CLOSURE: Final = 14
    CLOSURE_END: Final = 15
    CHECKPOINT: Final = 16
    CHECKPOINT_END: Final = 17
    COMPILE: Final = 18
    COMPILE_END: Final = 19
    GC: Final = 20  # detail: the generation
    GC_END: Final = 21
    STALL: Final = 22  # our own work at the edge of a window
    STALL_END: Final = 23

    # A trainer's calls. The detail at both ends is the phase.
    LOAD: Final = 24  # of the next batch, or batches
    LOAD_END: Final = 25
    BATCH: Final = 26
    BATCH_END: Final = 27
    EXTRA_BATCH: Final = 28  # of a validation or a sanity check, which windows don't count
    EXTRA_BATCH_END: Final = 29
    VALIDATE: Final = 30
    VALIDATE_END: Final = 31
    PART: Final = 32
    PART_END: Final = 33

    SYNC: Final = 34  # waiting for other ranks
    SYNC_END: Final = 35
    ENVIRONMENT: Final = 36  # its `step`. The end's detail is the number of transitions
    ENVIRONMENT_END: Final = 37
    RESET: Final = 38  # an environment's
    RESET_END: Final = 39
    GENERATE: Final = 40
    GENERATE_END: Final = 41

    # These have no duration.
    STEP: Final = 48
    SETUP: Final = 49  # an optimizer was built. Detail: its id
    EVAL_MODE: Final = 50
    TRAIN_MODE: Final = 51
    BATCH_SIZE: Final = 52  # detail: twice the loader's batch size, plus 1 if all are that size
    DROPPED: Final = 53  # detail: the id of an iterator that no longer exists
    STAGE: Final = 54  # a trainer's loop may begin, or has ended. Detail: a Guide
    MODEL: Final = 55  # a module is called from outside any other. Detail: its id, plus NEW_BLOCK
    WEIGHTS: Final = 56  # before SETUP. Detail: twice the number of its `Model`, plus 1 if new
    BY_BACKWARD: Final = 57  # detail: whether, with no fetch, each backward pass has its own batch
    WAKE: Final = 58  # there is something to sample, though no loop has shown itself


class Guide:
    """Who says where steps are: nobody in a plain loop, or else a trainer's stage of some kind."""

    NOBODY, TRAINING, EVALUATION = range(3)


FIRST_INSTANT: Final = Event.STEP
CODE_COUNT: Final = Event.WAKE + 1
ENDS_OF_BACKWARD: Final = (Event.BACKWARD_END, Event.GRAD_END)
# The core relies on each end's code being the next after its call's.
END_OF: Final = {code: code + 1 for code in range(0, FIRST_INSTANT, 2)}
CALL_OF: Final = {end: code for code, end in END_OF.items()}
TRAINERS_CALLS: Final = frozenset(
    {Event.LOAD, Event.BATCH, Event.EXTRA_BATCH, Event.VALIDATE, Event.PART}
)
_BESIDE_LOOPS = (Event.CHECKPOINT, Event.STOP_WORKERS, Event.STALL, Event.SYNC)
NO_SIGN_OF_A_LOOP: Final = frozenset(
    {*_BESIDE_LOOPS, *(END_OF[code] for code in _BESIDE_LOOPS), Event.DROPPED}
)

OF_ENVIRONMENTS: Final = frozenset(
    {Event.ENVIRONMENT, Event.ENVIRONMENT_END, Event.RESET, Event.RESET_END}
)
# A helper that only steps environments, or calls modules to transform data, has no loop to record.
NOTHING_FOR_A_HELPER: Final = NO_SIGN_OF_A_LOOP | OF_ENVIRONMENTS | {Event.MODEL, Event.WAKE}

PHASE_OF: Final = {
    Event.ITERATE: rows.DATA,
    Event.FETCH: rows.DATA,
    Event.BACKWARD: rows.BACKWARD,
    Event.GRAD: rows.BACKWARD,
    Event.OPTIMIZER: rows.OPTIMIZER,
    Event.SCALER: rows.OPTIMIZER,
    Event.CLOSURE: rows.FORWARD,
    Event.CHECKPOINT: rows.CHECKPOINT,
    Event.COMPILE: rows.COMPILE,
    Event.GC: rows.GC,
    Event.STOP_WORKERS: rows.DATA,
    Event.STALL: rows.OTHER,
    Event.SYNC: rows.SYNC,
    Event.ENVIRONMENT: rows.ENVIRONMENT,
    Event.RESET: rows.ENVIRONMENT,
    Event.GENERATE: rows.ROLLOUT,
}

ALL_THREADS: Final = -1  # the thread of a collection, which stops them all
RAISED: Final = -1  # the detail of a call that ended in an exception

# The detail of a SYNC that lasts until its backward pass ends, and of a COMPILE within one.
IN_BACKWARD: Final = 1
NEW_BLOCK: Final = 1  # in the detail of MODEL: a `no_grad` block was entered since the last
UNKNOWN_SIZE: Final = -2  # the detail of BATCH_SIZE for a loader that does not state one

# The detail of a fetch that gave a batch.
BATCH_NO_GRAD: Final = 1
BATCH_ON_DEVICE: Final = 2  # only looked at while edges are watched
BATCH_SIZE_SHIFT: Final = 2


def bits(*codes: int) -> int:
    return sum(1 << code for code in set(codes))
