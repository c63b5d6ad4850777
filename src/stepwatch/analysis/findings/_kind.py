"""What a kind of finding is made of."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from stepwatch.analysis.findings._advice import Advice, actions_of, sentence_of
from stepwatch.analysis.run.loop import Loop
from stepwatch.analysis.savings import saving
from stepwatch.analysis.schema.parts import Finding, Where
from stepwatch.analysis.schema.run import RunReport

_Source = TypeVar("_Source")


class Cause(NamedTuple):
    """What a detector found. Its kind makes a `Finding` of it."""

    where: Where | None
    saving_share: float | None  # None for a threat, which costs no time yet
    evidence: str
    advice: Advice
    rank: int | None = None
    is_upper_bound: bool = False
    holder: str | None = None
    since_step: int | None = None


@dataclass(frozen=True)
class Check(Generic[_Source]):
    """How a kind is looked for in one type of source, with its row in the docs' tables.

    The sources are a run's loop (`Ledger`), the set-up between its trainings (`Sweep`), its ranks
    side by side (`RecordedJob`), their last positions (`UnfinishedJob`), its memory
    (`JobMemory`), one trace (`TraceCosts`) and a job's traces (`TracedJob`).
    """

    source: type[_Source]
    find: Callable[[_Source], Iterable[Cause]]
    when: str  # it is reported, in Markdown
    saving: str  # what counts as that
    after: str | None = None  # another kind, to take its turn right after and not in its own place


@dataclass(frozen=True, kw_only=True)
class Kind:
    """One kind of finding, with all that the reports, the page and the docs know of it."""

    name: str  # in the JSON
    title: str  # in the terminal and on the page
    checks: Sequence[Check[Any]]
    # It could end the run, so it is listed first and no other finding hides it.
    is_threat: bool = False
    # Two functions are two findings, and only the same function's are merged across ranks.
    is_per_function: bool = False
    # One source can give several findings, and the first word of the evidence says which is which.
    has_several_causes: bool = False
    # If a rank is late in one of these phases, this kind of finding on it is taken for the reason.
    phases: Sequence[int] = ()
    # Its advice is then better than the straggler's own.
    advises_a_straggler: bool = False
    # Whether the run's steps would have shown it. A window, which the profiler slows, shows it
    # worse, and is believed only where they would not.
    shows_without_windows: Callable[[RunReport], bool] = lambda report: False
    # Whether the latest steps alone, which `stepwatch top` reads, would overstate it.
    needs_whole_run: Callable[[list[Loop]], bool] = lambda loops: False

    def finding(self, cause: Cause) -> Finding:
        actions = actions_of(cause.advice, cause.where)
        gains = [each.saving_share for each in actions if each.saving_share is not None]
        return Finding(
            kind=self.name,
            rank=cause.rank,
            where=cause.where,
            saving_share=None if cause.saving_share is None else saving(cause.saving_share),
            advice_saving_share=max(gains, default=None),
            evidence=cause.evidence,
            advice=sentence_of(cause.advice),
            is_upper_bound=cause.is_upper_bound,
            actions=actions,
            holder=cause.holder,
            since_step=cause.since_step,
        )


class TimeBudget(Protocol):
    """What a detector weighs its evidence against: a run's `Ledger`, or a `TraceCosts`."""

    floor_s: float  # the least time that is worth a finding
    notes: list[str]
    device_name: str

    def share(self, seconds: float) -> float: ...

    def per_step(self, seconds: float) -> str: ...
