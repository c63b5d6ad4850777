"""Single steps as timelines: their phases in order, and the calls of spans in them."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

from stepwatch.analysis.run.loop import CLOCK_SLACK_NS
from stepwatch.analysis.run.rank_loops import ProcessLoop
from stepwatch.store import rows
from stepwatch.store.reader import StoredProcess
from stepwatch.store.records import Excerpt
from stepwatch.store.rows import (
    END_OF_TIME_NS,
    FORWARD,
    PHASES,
    SLICE,
    SPAN_CALL,
    VALIDATION,
    RowFlag,
    unpack_rows,
)

# For a step of which only the totals are known.
_USUAL_ORDER: Final = (
    *(rows.DATA, rows.COMPILE, rows.FORWARD, rows.BACKWARD, rows.SYNC, rows.OPTIMIZER),
    *(rows.GC, rows.HOOKS, rows.OTHER, rows.VALIDATION, rows.CHECKPOINT),
)
_TOLERANCE = 0.02  # of a step's time. An excerpt that is further from the step's totals is not used
_MAX_LANES = 8  # of nested spans, which fit under a step on the page
MAX_IN_LANES = 150  # calls that are drawn for one step, which bounds the page's size


class NamedInterval(NamedTuple):
    """A phase, a span's call or an operator, from its start to its end."""

    name: str
    start_ns: int
    end_ns: int


class StepTimelines:
    """Gives each step of a loop as a row of phases, in their true order where that was kept."""

    def __init__(self, each: ProcessLoop) -> None:
        self._loop = each.loop
        own = (x for x in each.process.excerpts if x.thread == each.thread_number)
        self._excerpts = sorted(own, key=lambda excerpt: excerpt.start_ns)
        self._starts = [excerpt.start_ns for excerpt in self._excerpts]

    def may_have_order(self, step: int) -> bool:
        return self._excerpt_of(step) is not None

    def _excerpt_of(self, step: int) -> Excerpt | None:
        start_ns = int(self._loop.step_start_ns[step])
        at = bisect_left(self._starts, start_ns - CLOCK_SLACK_NS)
        is_found = at < len(self._starts) and self._starts[at] <= start_ns + CLOCK_SLACK_NS
        return self._excerpts[at] if is_found else None

    def phases_of(self, step: int) -> tuple[list[NamedInterval], bool]:
        """A step's phases, and whether they are in the order that they came."""
        loop = self._loop
        start_ns, phase_ns = int(loop.step_start_ns[step]), loop.step_phase_ns[step].tolist()
        if excerpt := self._excerpt_of(step):
            slices = list(unpack_rows(SLICE, excerpt.packed))
            error_ns = abs(sum(ns for _, ns in slices) - sum(phase_ns))
            if (
                error_ns <= _TOLERANCE * sum(phase_ns)
                or loop.step_flags[step] & RowFlag.SHARED_FETCH
            ):
                rebooked = {VALIDATION: FORWARD} if loop.eval_is_forward else {}
                named = ((rebooked.get(phase, phase), ns) for phase, ns in slices)
                return list(_in_a_row(start_ns, named)), True
        return list(_in_a_row(start_ns, ((x, phase_ns[x]) for x in _USUAL_ORDER))), False


def _in_a_row(start_ns: int, slices: Iterable[tuple[int, float]]) -> Iterator[NamedInterval]:
    for phase, ns in slices:
        if 1 <= ns < END_OF_TIME_NS and phase < len(PHASES):
            yield NamedInterval(PHASES[phase], start_ns, start_ns := start_ns + int(ns))


def span_calls(process: StoredProcess) -> dict[int, list[NamedInterval]]:
    """The stored calls of spans by thread, each before those inside it."""
    calls: dict[int, list[NamedInterval]] = {}
    for each in process.span_calls:
        for start_ns, end_ns, thread, name in unpack_rows(SPAN_CALL, each.packed):
            if name < len(each.names) and start_ns <= end_ns:
                calls.setdefault(thread, []).append(
                    NamedInterval(each.names[name], start_ns, end_ns)
                )
    return {thread: sorted(pieces, key=_outer_first) for thread, pieces in calls.items()}


def lanes_of(pieces: list[NamedInterval], start_ns: int, end_ns: int) -> list[list[NamedInterval]]:
    """The longest intervals in a stretch, cut to it, each in a lane under those that hold it."""
    inside = [
        NamedInterval(x.name, max(x.start_ns, start_ns), min(x.end_ns, end_ns))
        for x in pieces
        if x.start_ns < end_ns and x.end_ns > start_ns
    ]
    longest = sorted(inside, key=lambda x: x.start_ns - x.end_ns)[:MAX_IN_LANES]
    lanes: list[list[NamedInterval]] = []
    for piece in sorted(longest, key=_outer_first):
        busy = [at for at, lane in enumerate(lanes) if lane[-1].end_ns > piece.start_ns]
        if (depth := max(busy, default=-1) + 1) == len(lanes):
            lanes.append([])
        lanes[depth].append(piece)
    return lanes[:_MAX_LANES]


def since(pieces: list[NamedInterval], start_ns: int) -> list[tuple[str, float, float]]:
    """Intervals as the page takes them: a name, and a start and a length in seconds."""
    return [(x.name, (x.start_ns - start_ns) / 1e9, (x.end_ns - x.start_ns) / 1e9) for x in pieces]


def _outer_first(piece: NamedInterval) -> tuple[int, int]:
    return piece.start_ns, -piece.end_ns
