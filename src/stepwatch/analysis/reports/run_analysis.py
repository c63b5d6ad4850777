"""A run, or one stage of it, with what its report, page and exports share worked out once."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from stepwatch.analysis.ranks.job import RankComparison
from stepwatch.analysis.ranks.summary import RankSummary, summarise_rank
from stepwatch.analysis.run.device.times import DeviceTimes, device_times, on_devices
from stepwatch.analysis.run.discovery import find_ranks
from stepwatch.analysis.run.loop_data import LoopData, gather_loop_data
from stepwatch.analysis.run.rank_loops import RankLoops
from stepwatch.analysis.run.trainings import Setup, Sweep, first_setup, setups_between
from stepwatch.store.reader import StoredProcess, StoredRun
from stepwatch.store.records import SpanTotals


class AllRanks(NamedTuple):
    """What all ranks come to, where only a few of them are read in full."""

    comparison: RankComparison
    spans: dict[str, SpanTotals]
    trainers: list[StoredProcess]
    outline: StoredRun


@dataclass(frozen=True)
class RunAnalysis:
    """A stored run's loops, device times and ranks, each worked out when it is first needed."""

    run: StoredRun
    all_ranks: AllRanks | None = None

    @cached_property
    def ranks(self) -> RankLoops:
        return find_ranks(self.run.processes)

    @cached_property
    def setups(self) -> list[Setup]:
        return setups_between(self.ranks, self.run.processes)

    @cached_property
    def sweep(self) -> Sweep:
        first = first_setup(self.ranks, self.run.processes) if self.setups else None
        loops_s = sum(each.loop.wall_s for each in self.training_loops)
        return Sweep(self.setups, loops_s + sum(each.total_s for each in self.setups), first)

    @cached_property
    def steady(self) -> RankLoops:
        return self.ranks.undisturbed()

    @property
    def trainers(self) -> list[StoredProcess]:
        return self.ranks.trainers or self.run.processes[:1]

    @cached_property
    def devices(self) -> list[DeviceTimes | None]:
        return [device_times(each) for each in self.ranks.loops]

    @cached_property
    def steady_devices(self) -> list[DeviceTimes | None]:
        if not any(len(each.loop.left_out_ns[0]) for each in self.steady.loops):
            return self.devices
        return list(map(device_times, self.steady.loops))

    @cached_property
    def paced(self) -> RankLoops:
        """The steady loops, with their steps on the device's timeline where there is one."""
        return on_devices(self.steady, self.steady_devices)

    @cached_property
    def training_loops(self) -> list[LoopData]:
        """Each rank's training loop, without the steps that a window slowed."""
        return gather_loop_data(self.run, self.steady, self.steady_devices)

    @cached_property
    def summaries(self) -> list[RankSummary]:
        devices = iter(self.devices)
        return [
            summarise_rank(rank, rest, [next(devices) for _ in rank])
            for rank, rest in zip(self.ranks.ranks, self.paced.ranks, strict=True)
        ]

    @cached_property
    def comparison(self) -> RankComparison | None:
        """None for a job of one rank."""
        if self.all_ranks:
            return self.all_ranks.comparison
        if all(each.info.world_size == 1 for each in self.trainers):
            return None
        return RankComparison(self.summaries)
