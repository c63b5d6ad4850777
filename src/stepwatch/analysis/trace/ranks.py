"""Matches collectives across ranks, and tells transfer from waiting.

A collective ends on all ranks together, so the one that spent least time in it came last, and that
time is the transfer. No two ranks' clocks are compared.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stepwatch.analysis.schema.trace import Collective, RankWait
from stepwatch.analysis.trace.collectives import Calls, CollectiveSeries
from stepwatch.analysis.trace.tree import sum_by
from stepwatch.traces.columns import Ints

# Only in these does every rank wait for every other.
_ALL_WAIT = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")
_SAME_SIZE_EVERYWHERE = ("all_reduce", "broadcast")


class RankCalls(NamedTuple):
    """The collectives in one rank's trace."""

    rank: int
    world_size: int | None
    calls: dict[CollectiveSeries, Calls]


class Match(NamedTuple):
    """One series on several ranks. Tables have a row for each rank, and a column for each call."""

    series: CollectiveSeries
    ranks: Ints
    duration_ns: Ints
    exposed_ns: Ints
    size_bytes: Ints

    @property
    def transfer_ns(self) -> Ints:
        shortest: Ints = self.duration_ns.min(axis=0)
        return shortest

    @property
    def waiting_ns(self) -> Ints:
        return self.duration_ns - self.transfer_ns

    @property
    def exposed_waiting_ns(self) -> Ints:
        """The waiting that held training up.

        A call that ends sooner loses its exposed end first.
        """
        return np.minimum(self.waiting_ns, self.exposed_ns)

    @property
    def last(self) -> Ints:
        """The rank that came last to each call, or -1 if that can't be told."""
        shortest, second = np.sort(self.duration_ns, axis=0)[:2]
        is_clear = self.duration_ns.max(axis=0) > shortest
        if self.series.name not in _ALL_WAIT:  # the root may be quick without being late
            is_clear &= 2 * (second - shortest) > self.duration_ns.max(axis=0) - shortest
        return np.where(is_clear, self.ranks[self.duration_ns.argmin(axis=0)], -1)


@dataclass
class Matching:
    """The series of collectives that were matched across ranks, and why the others were not."""

    matches: list[Match] = field(default_factory=list)
    unmatched: Counter[str] = field(default_factory=Counter)  # calls, by the reason

    @property
    def ranks(self) -> set[int]:
        return {rank for each in self.matches for rank in each.ranks.tolist()}


def match_up(traces: list[RankCalls]) -> Matching:
    found = defaultdict[tuple[int | None, CollectiveSeries], list[tuple[int, Calls]]](list)
    for trace in traces:
        for series, calls in trace.calls.items():
            found[trace.world_size, series].append((trace.rank, calls))
    matching = Matching()
    ranks_of_job = Counter(size for size, _ in {(x.world_size, x.rank) for x in traces})
    for (world_size, series), members in found.items():
        if ranks_of_job[world_size] < 2:
            continue
        if series.name in _SAME_SIZE_EVERYWHERE:  # gloo's threads start theirs in any order
            members = [(rank, _by_size(calls)) for rank, calls in members]
        if reason := _mismatch(series, members):
            matching.unmatched[reason] += max(len(calls.duration_ns) for _, calls in members)
            continue
        members.sort(key=lambda member: member[0])
        duration, exposed, size = np.array([calls for _, calls in members]).transpose(1, 0, 2)
        ranks = np.array([rank for rank, _ in members])
        matching.matches.append(Match(series, ranks, duration, exposed, size))
    return matching


def _by_size(calls: Calls) -> Calls:
    order = np.argsort(calls.size_bytes, kind="stable")
    return Calls(*(column[order] for column in calls))


def _mismatch(series: CollectiveSeries, members: list[tuple[int, Calls]]) -> str | None:
    if series.name == "send_recv":
        return "they are sends and receives, where ranks differ by design"
    if len(members) < 2:
        return "only one trace has their step or group"
    if len({rank for rank, _ in members}) < len(members):
        return "two traces have the same rank and step"
    if len({len(calls.duration_ns) for _, calls in members}) > 1:
        return "the ranks' traces hold different numbers of them"
    sizes = {calls.size_bytes.tobytes() for _, calls in members if calls.size_bytes.min() >= 0}
    if series.name in _SAME_SIZE_EVERYWHERE and len(sizes) > 1:
        return "their sizes differ between ranks"
    return None


def _delays_ns(matches: list[Match]) -> Counter[int]:
    """How long each rank kept a typical other one waiting. -1 stands for no rank in particular."""
    delays = Counter[int]()
    for match in matches:
        waited = np.median(np.sort(match.waiting_ns, axis=0)[1:], axis=0).astype(np.int64)
        ranks, which = np.unique(match.last, return_inverse=True)
        delays.update(
            dict(zip(ranks.tolist(), sum_by(which, waited, len(ranks)).tolist(), strict=True))
        )
    return delays


def collective_table(matches: list[Match]) -> list[Collective]:
    alike = defaultdict[tuple[str, str], list[Match]](list)
    for match in matches:
        alike[match.series.name, match.series.group].append(match)
    table = []
    for (name, group), some in alike.items():
        blamed = [rank for rank, ns in _delays_ns(some).most_common() if rank >= 0 and ns]
        has_sizes = all(each.size_bytes.min() >= 0 for each in some)
        table.append(
            Collective(
                name=name,
                group=group or None,
                ranks=max(len(each.ranks) for each in some),
                calls=sum(len(each.transfer_ns) for each in some),
                size_bytes=round(sum(_mean(x.size_bytes) for x in some)) if has_sizes else None,
                transfer_s=sum(int(each.transfer_ns.sum()) for each in some) / 1e9,
                waiting_s=round(sum(_mean(each.waiting_ns) for each in some)) / 1e9,
                last_rank=next(iter(blamed), None),
            )
        )
    return sorted(table, key=lambda each: -each.transfer_s - each.waiting_s)


def rank_table(matches: list[Match]) -> list[RankWait]:
    """Each rank's time in collectives, the one that kept the others waiting longest first."""
    sums = defaultdict[int, Ints](lambda: np.zeros(4, np.int64))
    for match in matches:
        calls, transfer_ns = len(match.transfer_ns), match.transfer_ns.sum()
        times_last = (match.last == match.ranks[:, None]).sum(axis=1)
        waiting_ns = match.waiting_ns.sum(axis=1)
        for at, rank in enumerate(match.ranks.tolist()):
            sums[rank] += (calls, transfer_ns, waiting_ns[at], times_last[at])
    delays = _delays_ns(matches)
    table = []
    for rank, row in sums.items():
        calls, transfer, waiting, last = row.tolist()
        table.append(RankWait(rank, calls, transfer / 1e9, waiting / 1e9, last, delays[rank] / 1e9))
    return sorted(table, key=lambda each: (-each.delay_s, each.rank))


def _mean(by_rank: Ints) -> float:
    return float(by_rank.sum(dtype=np.float64)) / len(by_rank)
