"""Segments: the pieces of a thread's timeline that steps are put together from."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import add
from typing import Final

from stepwatch.store.rows import PHASES, ROW, RowFlag

_STORED_FLAGS = (1 << 24) - 1
_MAX_COUNT = (1 << 32) - 1
_MAX_OPTIMIZERS = 64  # bounds a segment where each parameter has an optimizer of its own


class Hint:
    """Flags that only matter while steps are being found. They are not stored."""

    BACKWARD: Final = 1 << 24
    PRELUDE: Final = 1 << 25  # belongs with the fetch that follows
    AFTER_PASS: Final = 1 << 26  # begins where a loader ran out
    STEPPED_LATE: Final = 1 << 27  # an optimizer ran for the previous batch
    UPDATED_LATE: Final = 1 << 28  # and was not skipped
    NEW_OPTIMIZER: Final = 1 << 29
    LEFT: Final = 1 << 30  # the work on its batch is over
    OWN_BATCH: Final = 1 << 31  # with no fetch, its backward pass shows that it is a step


@dataclass(slots=True, eq=False)
class LoaderIteration:
    """One pass over a loader: the life of an iterator."""

    loader: int
    batch_size: int = 0  # 0: go by the arrays; negative: they can't be trusted
    all_full: bool = False
    sizes_match: bool = True
    batches: int = 0
    is_open: bool = True
    exhausted: bool = False
    trained: bool = False
    offered_ns: int | None = None  # when its last batch came, if fit to train on

    def count_batch(self, leading_dimension: int) -> int:
        """Return the batch's samples, or 0 if that can't be told."""
        self.batches += 1
        if self.all_full:
            return self.batch_size
        if self.batch_size and self.batches == 1:
            # A mismatch means that the first dimension is something else: time, or nodes.
            self.sizes_match = leading_dimension == self.batch_size
        leading_dimension = leading_dimension or self.batch_size  # known to be full
        fits = self.sizes_match and (not self.batch_size or leading_dimension <= self.batch_size)
        return leading_dimension if fits else 0


@dataclass(slots=True, eq=False)
class Segment:
    """At most one fetch and one round of training work. Never changed once it is handed on."""

    start_ns: int
    times: list[float]
    flags: int = 0
    source: LoaderIteration | None = None  # where its own batch came from
    consumes: LoaderIteration | None = None  # whose batch it works on, if it fetched none
    samples: int = 0
    batches: int = 0
    rounds: int = 0
    optimizers: tuple[int, ...] = ()

    def copy(self, add_flags: int = 0) -> "Segment":
        twin = Segment(self.start_ns, self.times[: len(PHASES)], self.flags | add_flags)
        twin.source, twin.consumes, twin.optimizers = self.source, self.consumes, self.optimizers
        twin.samples, twin.batches, twin.rounds = self.samples, self.batches, self.rounds
        return twin

    def __add__(self, later: "Segment") -> "Segment":
        both = self.copy(later.flags)
        both.times = list(map(add, both.times, later.times))
        both.source = later.source or self.source
        both.samples = later.samples if later.source else self.samples
        both.batches += later.batches
        both.rounds += later.rounds
        if both.rounds > 1:
            both.flags |= RowFlag.SEVERAL_ROUNDS
        if later.optimizers:
            new = tuple(key for key in later.optimizers if key not in self.optimizers)
            if len(new) < len(later.optimizers):
                both.flags |= RowFlag.SEVERAL_UPDATES
            both.optimizers = (self.optimizers + new)[-_MAX_OPTIMIZERS:]
        return both

    def pack(self, kind: int) -> bytes:
        return ROW.pack(
            self.start_ns,
            *self.times[: len(PHASES)],
            self.samples,
            min(self.batches, _MAX_COUNT),
            self.flags & _STORED_FLAGS | kind,
        )


def joined(segments: Iterable[Segment]) -> Segment:
    remaining = iter(segments)
    return sum(remaining, next(remaining))
