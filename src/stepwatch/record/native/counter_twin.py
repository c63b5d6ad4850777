"""counter.h in Python, for machines with no compiler."""

import functools

from stepwatch.record.native.counter import (
    COUNTS,
    FIRST_KEPT_BIT,
    ID_SLOTS,
    MAX_RULES,
    RULE,
    UNFINISHED,
    Do,
    Seen,
)
from stepwatch.record.native.events import RAISED

_REMEMBERED = 1024  # outcomes, which is many more than a loop has
_ENDS_A_STEP = Do.COUNT[0] | Do.COUNT[1] | Do.PAY
_KEEPS_AN_ID = sum(Do.KEEP_ID)
_SETTLES = Do.PAY | Do.FORGIVE | Do.FORGET
_REVISES = Do.OWE | Do.FORGIVE_ONE | _SETTLES

_rules: list[tuple[int, ...]] = []
_counted_codes = _paid = _unfinished = 0
_counts = [0] * COUNTS
_alarm: int | None = None


@functools.lru_cache(_REMEMBERED)
def _outcome_of(code: int, flags: int) -> tuple[int, list[int]]:
    """The flags after the rules, and the counts to add to."""
    for codes, when, unless, clears, sets in _rules:
        if codes >> code & 1 and flags & when == when and not flags & unless:
            flags = flags & ~clears | sets
    return flags, [index for index, flag in enumerate(Do.COUNT) if flags & flag]


class ThreadCounter:
    """One thread's flags, ids and tallies."""

    def __init__(self) -> None:
        self._flags = self._held = self._owed = 0
        self._ids = [0] * ID_SLOTS

    def count_event(self, code: int, detail: int) -> int:
        """Return RING if the hook is to be called, and RING_EARLY if that is before the event."""
        global _unfinished
        if not _counted_codes >> code & 1:
            return 0
        before, ids = self._flags, self._ids
        if detail:
            before |= Seen.NONZERO | Seen.ODD * (detail & 1) | Seen.RAISED * (detail == RAISED)
        if self._held:
            before |= Seen.HOLDS_ONE | Seen.HOLDS_MORE * (self._held > 1)
        if self._owed:
            before |= Seen.OWES
        if detail in ids:
            for slot, flag in enumerate(Seen.SAME_ID):
                before |= flag * (detail == ids[slot])
        flags, counted = _outcome_of(code, before)

        self._flags = flags >> FIRST_KEPT_BIT << FIRST_KEPT_BIT
        if (flags ^ before) & UNFINISHED:
            _unfinished += 1 if flags & UNFINISHED else -1
        for index in counted:
            _counts[index] += 1
        if flags & _KEEPS_AN_ID:
            for slot, flag in enumerate(Do.KEEP_ID):
                ids[slot] = detail if flags & flag else ids[slot]
        if flags & _REVISES:
            self._revise_tallies(flags)
        self._held += bool(flags & Do.HOLD) - bool(flags & Do.COUNT[0] and self._held)
        is_due = flags & _ENDS_A_STEP and _alarm is not None and _counts[0] + _counts[1] >= _alarm
        return flags & (Do.RING | Do.RING_EARLY) | (Do.RING if is_due else 0)

    def _revise_tallies(self, flags: int) -> None:
        global _paid, _unfinished
        before = self._owed
        owed = before + bool(flags & Do.OWE) - bool(flags & Do.FORGIVE_ONE and before)
        paying = owed if flags & Do.PAY else 0
        self._owed = 0 if flags & _SETTLES else owed
        self._held = 0 if flags & Do.FORGET else self._held + before - self._owed - paying
        _counts[0] += paying
        _paid += paying
        _unfinished += self._owed - before


def set_rules(table: bytes, /) -> None:
    global _counted_codes
    if len(table) > MAX_RULES * RULE.size or len(table) % RULE.size:
        raise ValueError(f"expected up to {MAX_RULES} packed rules")
    _rules[:] = RULE.iter_unpack(table)
    _outcome_of.cache_clear()
    _counted_codes = functools.reduce(int.__or__, (rule[0] for rule in _rules), 0)


def get_counts() -> tuple[int, ...]:
    return *_counts, _paid, _unfinished


def set_alarm(at: int | None, /) -> None:
    global _alarm
    _alarm = at


def forget_unfinished() -> None:
    global _unfinished
    _unfinished = 0
