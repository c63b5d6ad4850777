"""The form in which the core is given its rules for counting steps. counter.h mirrors it.

Each thread has a word of flags. At an event the core adds what it has `Seen`, applies that event's
rules in order, and carries out each `Do` that they have set. It keeps the outcome, so the same
event in the same state costs one lookup. steps/definition.py has the rules.
"""

import struct
from collections.abc import Iterable
from typing import Final, NamedTuple

from stepwatch.record.native.events import bits

RULE: Final = struct.Struct("=5Q")
MAX_RULES: Final = 128
ID_SLOTS, COUNTS = 4, 5


class Seen:
    """What the core tells the rules about an event. The flags last for that event only."""

    SAME_ID: Final = tuple(1 << slot for slot in range(ID_SLOTS))  # its detail is in that slot
    RAISED: Final = 1 << 4
    NONZERO: Final = 1 << 5  # of the detail, as is the next
    ODD: Final = 1 << 6
    HOLDS_ONE: Final = 1 << 7  # or more, by the thread's tally of batches
    HOLDS_MORE: Final = 1 << 8
    OWES: Final = 1 << 9  # by its tally of steps that may have ended


class Do:
    """What the rules ask of the core. The flags last for that event only."""

    COUNT: Final = tuple(1 << 10 + index for index in range(COUNTS))  # add 1 to that count
    KEEP_ID: Final = tuple(1 << 15 + slot for slot in range(ID_SLOTS))  # put the detail there
    RING: Final = 1 << 19  # call `on_step`, as do the first two counts once they reach the alarm
    RING_EARLY: Final = 1 << 20  # any such call comes before the event is logged
    # The thread's two tallies, in the order in which they are applied.
    OWE: Final = 1 << 21  # one more step may have ended, and used up a batch
    FORGIVE_ONE: Final = 1 << 22  # one fewer, whose batch is held again
    PAY: Final = 1 << 23  # those that are owed did end, so add them to the first count
    FORGIVE: Final = 1 << 24  # none of them did
    FORGET: Final = 1 << 25  # nothing is held or owed
    HOLD: Final = 1 << 26  # one more batch. Adding to the first count uses one up


# The flags from here are the rules' own: a few for one event, and the rest kept until the next.
FIRST_PASSING_BIT, FIRST_KEPT_BIT = 27, 32
UNFINISHED: Final = 1 << FIRST_KEPT_BIT  # the core counts the threads that have this one


class Rule(NamedTuple):
    """At these events, with all flags of `when` and none of `unless`: clear some, then set some."""

    events: tuple[int, ...]
    when: int = 0
    unless: int = 0
    clears: int = 0
    sets: int = 0


def packed(rules: Iterable[Rule]) -> bytes:
    return b"".join(RULE.pack(bits(*events), *flags) for events, *flags in rules)
