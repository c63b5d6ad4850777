"""What a step is. The report, operator windows and the device timer all go by this module.

A step is one training batch consumed, with its fetch and all that follows until the next.

1. `stepwatch.step()` ends a step. Once it has been called, nothing else does.
2. Under a trainer, each of its batches is a step.
3. In a plain loop, a fetched batch that is trained on is a step, however many backward passes and
   optimizers work on it. Batches that are zipped from several loaders are one.
4. Batches that are fetched together or ahead are a step each.
5. With no fetch, a step is one turn of the optimizers: it lasts until one of them steps again.
6. But where one line runs backward pass after backward pass, each has its own batch, and is a step.

Windows and the device timer must know at once, on the training thread, so the core counts by
`LIVE_RULES`. The report can wait to see what a batch was for: stepper.py holds batches until then,
and asks the functions at the end. tests/record/steps/test_agreement.py holds the two to the same
steps.
"""

from collections.abc import Iterable
from typing import Final

from stepwatch.record.native.counter import (
    FIRST_KEPT_BIT,
    FIRST_PASSING_BIT,
    UNFINISHED,
    Do,
    Rule,
    Seen,
)
from stepwatch.record.native.events import ENDS_OF_BACKWARD, Event
from stepwatch.record.steps.segment import Hint, LoaderIteration, Segment
from stepwatch.store.rows import FORWARD, VALIDATION, RowFlag

# A loop that makes one of these calls is done with the batch that it has trained on.
TURNS_TO_A_BATCH: Final = (Event.ITERATE, Event.FETCH, Event.LOAD, Event.BATCH, Event.EXTRA_BATCH)
UPDATE_BEGINS: Final = (Event.OPTIMIZER, Event.SCALER)
UPDATE_ENDS: Final = (Event.OPTIMIZER_END, Event.SCALER_END)

# As it happens
#
# Each thread has a set of flags, and at each event the rules for it apply in order. For example,
# `Rule(TURNS_TO_A_BATCH, UNFINISHED, sets=END_STEP)` reads: at a fetch, if the last batch was
# trained on, a step ends. That is how every step of a simple loop ends. The rest are for points 1,
# 2, 4 and 5, and for zipped loaders.

# The counts are those of `counting.Counts`, in its order.
END_STEP, COUNT_MARK, COUNT_UPDATE, COUNT_BACKWARD, COUNT_SHARED = Do.COUNT
# The ids are of the iterator that feeds the loop; of the optimizers that begin and end a turn; and
# of one that came between or after those.
IS_SOURCE, IS_FIRST, IS_LAST, IS_OTHER = Seen.SAME_ID
KEEP_SOURCE, KEEP_FIRST, KEEP_LAST, KEEP_OTHER = Do.KEEP_ID
NO_GRAD = Seen.ODD  # at the end of a fetch

(
    BY_WORK,  # no fetch will end this step, so its backward pass or its optimizers must
    OPENS_TURN,  # this optimizer begins a turn
    NEW_ROUND,  # this call begins work of a kind that the step has had already
) = (1 << FIRST_PASSING_BIT + index for index in range(3))

# UNFINISHED says that the work since the last edge is a step. The thread's other flags are:
(
    STARTED,  # it has shown a sign of a loop, as autograd's threads don't
    MARKED,  # it has called step()
    GUIDED,  # it is in a trainer's stage
    LOADED,  # and that trainer says when it loads batches
    IN_BATCH,
    IN_FETCH,
    IN_BACKWARD,
    IN_CLOSURE,
    IN_UPDATE,
    # The step in progress
    HAS_BATCH,
    HAS_GRADIENTS,
    AWAITS_UPDATE,  # no optimizer has followed its last backward pass
    HAS_UPDATED,
    # The source of batches
    SOURCE_OPEN,
    SOURCE_TRAINED,
    FROM_SOURCE,  # the fetch in progress is
    GOT_ONE,  # since the last training
    GOT_SEVERAL,  # or it has run out, so held batches follow with no fetch between them
    ENDED_IN_DOUBT,  # a step has, since the last fetch
    # The optimizers' turn
    KNOWS_FIRST,
    KNOWS_LAST,
    KNOWS_OTHER,
    ENDS_TURN,  # the optimizer that is stepping is expected to
    JOINS_TURN,  # it has come after the one that was expected to
    TURN_ENDED,
    # The loop's habits
    DIFFERENTIATES,
    ACCUMULATES,  # held batches get a backward pass each, with no optimizer between them
    REUSES_BATCHES,  # one batch gets several rounds of work
    FETCHES_TOGETHER,  # several batches at a time, which are a step each
    BY_BACKWARD,  # point 6 applies
) = (UNFINISHED << 1 + index for index in range(30))

_INSIDE_A_CALL = IN_BATCH | IN_FETCH | IN_BACKWARD | IN_CLOSURE
_OF_THE_STEP = UNFINISHED | HAS_BATCH | AWAITS_UPDATE | HAS_UPDATED
_OF_THE_SOURCE = SOURCE_TRAINED | GOT_ONE | GOT_SEVERAL
_OF_THE_TURN = KNOWS_FIRST | KNOWS_OTHER | TURN_ENDED
_HABITS = ACCUMULATES | REUSES_BATCHES | FETCHES_TOGETHER
_ALL_KEPT = (1 << 64) - (1 << FIRST_KEPT_BIT)

_CALLS = (
    (Event.BATCH, Event.BATCH_END, IN_BATCH),
    (Event.FETCH, Event.FETCH_END, IN_FETCH),
    (Event.BACKWARD, Event.BACKWARD_END, IN_BACKWARD),
    (Event.CLOSURE, Event.CLOSURE_END, IN_CLOSURE),
)
_SIGNS_OF_A_LOOP = (*TURNS_TO_A_BATCH, Event.SETUP, Event.BACKWARD)
_FETCHED, _BACKWARD, _BACKWARD_END = (Event.FETCH_END,), (Event.BACKWARD,), (Event.BACKWARD_END,)
_WORK_BEGINS, _WORK_ENDS = (*_BACKWARD, *UPDATE_BEGINS), (*_BACKWARD_END, *UPDATE_ENDS)
_WORK = (*_WORK_BEGINS, *_WORK_ENDS)
_EDGES = (*TURNS_TO_A_BATCH, *_WORK)


def _only(rules: Iterable[Rule], when: int = 0, unless: int = 0) -> list[Rule]:
    return [rule._replace(when=rule.when | when, unless=rule.unless | unless) for rule in rules]


_IN_ANY_LOOP = [
    Rule(_SIGNS_OF_A_LOOP, unless=STARTED, sets=STARTED | Do.RING | Do.RING_EARLY),  # step 0
    Rule(_BACKWARD_END, unless=Seen.RAISED, sets=COUNT_BACKWARD),
    Rule(UPDATE_ENDS, sets=COUNT_UPDATE),
    *_only(
        [
            Rule(TURNS_TO_A_BATCH, UNFINISHED, sets=END_STEP | Do.RING_EARLY),
            # At least one step lies between two fetches with training between them.
            Rule(
                TURNS_TO_A_BATCH,
                ENDED_IN_DOUBT,
                unless=UNFINISHED,
                sets=END_STEP | Do.RING_EARLY | Do.FORGIVE_ONE,
            ),
            Rule(TURNS_TO_A_BATCH, clears=ENDED_IN_DOUBT),
        ],
        unless=_INSIDE_A_CALL,
    ),
]

_MARKS = [
    Rule((Event.STEP,), unless=MARKED, sets=Do.RING),
    Rule((Event.STEP,), clears=UNFINISHED | ENDED_IN_DOUBT, sets=STARTED | MARKED | COUNT_MARK),
]

_TRAINERS = [
    Rule((Event.STAGE,), clears=_ALL_KEPT & ~(STARTED | MARKED | UNFINISHED), sets=Do.FORGET),
    Rule((Event.STAGE,), Seen.NONZERO, sets=GUIDED),
    Rule((Event.LOAD,), GUIDED, sets=LOADED),
    Rule((Event.BATCH,), LOADED | END_STEP, sets=COUNT_SHARED),
    Rule((Event.BATCH_END,), GUIDED, unless=Seen.RAISED | MARKED, sets=UNFINISHED),
]

# One iterator is the source, whose batches are held until a step uses them up. Any other is zipped
# with it, or is for a validation.
_FETCHES = [
    # What was read before set-up or another pass, and never trained on, was only looked at.
    Rule((Event.ITERATE,), unless=SOURCE_TRAINED, clears=SOURCE_OPEN, sets=Do.FORGET),
    Rule((Event.SETUP,), unless=DIFFERENTIATES, clears=SOURCE_OPEN | HAS_BATCH, sets=Do.FORGET),
    Rule((Event.DROPPED,), SOURCE_OPEN | IS_SOURCE, clears=SOURCE_OPEN, sets=Do.FORGET),
    Rule((Event.FETCH,), clears=FROM_SOURCE | IN_UPDATE | _OF_THE_TURN),
    Rule((Event.FETCH,), IS_SOURCE, sets=FROM_SOURCE),
    Rule((Event.FETCH,), unless=SOURCE_OPEN, sets=KEEP_SOURCE | FROM_SOURCE),
    Rule(_FETCHED, sets=HAS_BATCH),
    Rule(_FETCHED, Seen.RAISED, clears=HAS_BATCH),
    *_only(
        [
            Rule(_FETCHED, unless=SOURCE_TRAINED, sets=Do.FORGET),
            Rule(_FETCHED, clears=SOURCE_OPEN, sets=GOT_SEVERAL | Do.FORGIVE),
        ],
        when=Seen.RAISED | FROM_SOURCE | SOURCE_OPEN,
    ),
    *_only(
        [
            Rule(_FETCHED, clears=GOT_SEVERAL),
            Rule(_FETCHED, unless=SOURCE_OPEN, clears=_OF_THE_SOURCE, sets=Do.FORGET),
            Rule(_FETCHED, GOT_ONE, sets=GOT_SEVERAL),
            Rule(_FETCHED, sets=SOURCE_OPEN | GOT_ONE | Do.HOLD),
        ],
        when=FROM_SOURCE,
        unless=NO_GRAD | Seen.RAISED,
    ),
]

_WHO_ENDS_THE_STEP = [
    Rule(_WORK, unless=SOURCE_OPEN | Seen.HOLDS_ONE, sets=BY_WORK),  # there is no fetch
    Rule(_WORK, GOT_SEVERAL | Seen.HOLDS_MORE, sets=BY_WORK),  # the next batch is at hand
    Rule(_WORK, unless=SOURCE_OPEN | REUSES_BATCHES, sets=BY_WORK),  # on a pass's last batch
]

# A turn is expected to end with the optimizer that ended the one before.
_OPTIMIZERS_BEGIN = [
    # One that steps twice while the first has not has taken over, as in a second stage.
    Rule(UPDATE_BEGINS, KNOWS_OTHER | IS_OTHER | IS_LAST, sets=HAS_UPDATED),
    Rule(UPDATE_BEGINS, KNOWS_OTHER | IS_OTHER, clears=KNOWS_FIRST),
    Rule(UPDATE_BEGINS, unless=KNOWS_FIRST, sets=KNOWS_FIRST | KEEP_FIRST | OPENS_TURN),
    Rule(UPDATE_BEGINS, IS_FIRST, sets=OPENS_TURN),
    Rule(UPDATE_BEGINS, clears=ENDS_TURN | JOINS_TURN),
    Rule(UPDATE_BEGINS, OPENS_TURN, clears=KNOWS_OTHER | TURN_ENDED),
    Rule(UPDATE_BEGINS, OPENS_TURN | HAS_UPDATED, sets=NEW_ROUND),
    Rule(UPDATE_BEGINS, NEW_ROUND | BY_WORK, clears=KNOWS_LAST, sets=END_STEP | Do.RING_EARLY),
    Rule(UPDATE_BEGINS, unless=KNOWS_LAST, sets=KNOWS_LAST | KEEP_LAST | ENDS_TURN),
    Rule(UPDATE_BEGINS, IS_LAST, sets=ENDS_TURN),
    Rule(UPDATE_BEGINS, TURN_ENDED, unless=ENDS_TURN, sets=JOINS_TURN | KEEP_LAST),
    Rule(UPDATE_BEGINS, unless=OPENS_TURN | ENDS_TURN | KNOWS_OTHER, sets=KNOWS_OTHER | KEEP_OTHER),
    Rule(UPDATE_BEGINS, STARTED, unless=DIFFERENTIATES, sets=HAS_GRADIENTS),  # it needs none
    Rule(UPDATE_BEGINS, sets=IN_UPDATE),
]
_OPTIMIZERS_END = [
    Rule(UPDATE_ENDS, JOINS_TURN, unless=HAS_UPDATED, clears=UNFINISHED | HAS_GRADIENTS),
    Rule(UPDATE_ENDS, HAS_GRADIENTS, clears=GOT_ONE, sets=UNFINISHED | HAS_UPDATED),
    Rule(UPDATE_ENDS, ENDS_TURN, clears=KNOWS_OTHER, sets=TURN_ENDED),
    Rule(UPDATE_ENDS, ENDS_TURN | UNFINISHED | BY_WORK, sets=END_STEP),
]

_BACKWARD_PASSES = [
    Rule(TURNS_TO_A_BATCH, END_STEP | AWAITS_UPDATE, unless=REUSES_BATCHES, sets=ACCUMULATES),
    Rule(_BACKWARD, AWAITS_UPDATE, sets=NEW_ROUND),
    Rule(
        _BACKWARD,
        NEW_ROUND | BY_WORK | Seen.HOLDS_ONE,
        sets=END_STEP | Do.RING_EARLY | ACCUMULATES,
    ),
    *(
        Rule(_BACKWARD_END, batch, unless=Seen.RAISED, sets=UNFINISHED | AWAITS_UPDATE)
        for batch in (HAS_BATCH, SOURCE_OPEN, Seen.HOLDS_ONE)
    ),
    Rule(_BACKWARD_END, clears=GOT_ONE),
    Rule((Event.BY_BACKWARD,), clears=BY_BACKWARD),
    Rule((Event.BY_BACKWARD,), Seen.NONZERO, sets=BY_BACKWARD),
    *_only(
        [
            Rule(_BACKWARD, HAS_GRADIENTS, sets=END_STEP | Do.RING_EARLY),
            Rule(_BACKWARD_END, unless=Seen.RAISED, sets=UNFINISHED),
        ],
        when=BY_BACKWARD | BY_WORK,
        unless=HAS_BATCH | Seen.HOLDS_ONE,
    ),
    Rule(_BACKWARD_END, UNFINISHED | ACCUMULATES | BY_WORK | Seen.HOLDS_MORE, sets=END_STEP),
]

# Four fetches and then four backward passes may be four steps. They may also be one, of a loop that
# has skipped or prefetched three batches and gives each batch several passes. So until it is known
# to fetch together, the steps are only owed. They are paid if it next fetches several again, and
# forgiven if it fetches one. A count that is late can catch up, but a window can't be undone.
_STEPS_IN_DOUBT = [
    Rule(_WORK_ENDS, UNFINISHED | SOURCE_OPEN, sets=SOURCE_TRAINED),
    Rule(_WORK_BEGINS, NEW_ROUND | SOURCE_OPEN, unless=BY_WORK, sets=REUSES_BATCHES),
    Rule(
        _WORK,
        END_STEP | SOURCE_OPEN,
        unless=FETCHES_TOGETHER,
        clears=END_STEP | _OF_THE_STEP,
        sets=ENDED_IN_DOUBT | Do.OWE,
    ),
    Rule(_WORK_ENDS, Do.OWE, clears=HAS_GRADIENTS),
    Rule(_WORK, END_STEP | Seen.HOLDS_MORE, sets=COUNT_SHARED),
    Rule(
        (Event.FETCH,),
        FROM_SOURCE | SOURCE_OPEN | GOT_ONE | Seen.OWES,
        sets=FETCHES_TOGETHER | Do.PAY | Do.RING_EARLY,
    ),
    *_only(
        [
            Rule(_WORK_BEGINS, Seen.OWES, clears=ACCUMULATES, sets=REUSES_BATCHES | Do.FORGIVE),
            Rule(_WORK_BEGINS, clears=FETCHES_TOGETHER),
        ],
        when=SOURCE_OPEN | GOT_ONE,
        unless=GOT_SEVERAL,
    ),
]

_PLAIN_LOOPS = [
    Rule(ENDS_OF_BACKWARD, unless=Seen.RAISED | IN_FETCH, sets=HAS_GRADIENTS | DIFFERENTIATES),
    *_only(
        [
            *_FETCHES,
            *_WHO_ENDS_THE_STEP,
            Rule((Event.SETUP,), clears=_OF_THE_TURN | KNOWS_LAST | _HABITS),
            *_only(_OPTIMIZERS_BEGIN, unless=IN_UPDATE),  # a scaler or a wrapper calls another
            *_only(_OPTIMIZERS_END, when=IN_UPDATE, unless=Seen.RAISED),
            Rule(UPDATE_ENDS, clears=IN_UPDATE | AWAITS_UPDATE),
            *_BACKWARD_PASSES,
            *_STEPS_IN_DOUBT,
        ],
        unless=_INSIDE_A_CALL,
    ),
]

LIVE_RULES: Final = [
    *(Rule((end,), clears=inside) for _, end, inside in _CALLS),
    *_IN_ANY_LOOP,
    *_MARKS,
    *_TRAINERS,
    *_only(_PLAIN_LOOPS, unless=MARKED | GUIDED),
    Rule(_EDGES, END_STEP, clears=_OF_THE_STEP),
    Rule((*TURNS_TO_A_BATCH, *_WORK_ENDS), END_STEP, clears=HAS_GRADIENTS),
    Rule((Event.BATCH,), GUIDED, sets=IN_BATCH),
    *(Rule((begin,), sets=inside) for begin, _, inside in _CALLS if inside != IN_BATCH),
]

# With hindsight

EVALUATED: Final = RowFlag.NO_GRAD | RowFlag.EVAL_MODE

_NO_WORK_NS = 100_000  # more than a loop takes to skip a batch, and less than a forward pass
_SKIPPING_SHARE = 0.1  # of a forward pass, for models so small that they are faster than that
_FAR_LONGER = 2  # times the work on a batch, which its ordinary variation does not reach


def is_zipped(batch: Segment, source: LoaderIteration, work: Segment, is_first_step: bool) -> bool:
    """Whether `batch`, of another loader than `source`, is part of the step that does `work`."""
    other = batch.source
    if not other or (other.loader == source.loader and not other.is_open):
        return False  # a peek, or an earlier epoch
    if batch.flags & EVALUATED and not was_passed_over(batch, work):
        return False
    if is_first_step and sum(batch.times) > max(_FAR_LONGER * sum(work.times), _NO_WORK_NS):
        return False  # a peek, and then set-up
    # `next(iter(loader))` closes its pass at once; before training, that is a peek too.
    return other.is_open or (other.batches == 1 and not (other.exhausted or is_first_step))


def was_passed_over(batch: Segment, work: Segment) -> bool:
    """Whether the loop went straight on to the next fetch, so that `batch` is no step."""
    used_ns = batch.times[FORWARD] + batch.times[VALIDATION]
    return used_ns <= min(_NO_WORK_NS, work.times[FORWARD] * _SKIPPING_SHARE)


def awaits_backward(batch: Segment, work: Segment) -> bool:
    """Whether `work` is one backward pass for the summed losses of a whole loader."""
    least_ns = _FAR_LONGER * max(work.times[FORWARD], _NO_WORK_NS)
    return not batch.flags & EVALUATED and batch.times[FORWARD] > least_ns


def continues_turn(step: Segment, work: Segment) -> bool:
    """Whether `work`, with no fetch, is the rest of `step`: a generator's after the critic's."""
    source = step.source
    return not (
        step.flags & RowFlag.MARKED
        or work.flags & Hint.NEW_OPTIMIZER
        or (source and source.exhausted)
        or any(optimizer in step.optimizers for optimizer in work.optimizers)
    )
