"""A run, or one stage of it, with what its report, page and exports share worked out once."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from stepwatch.analysis.device.times import DeviceTimes, device_times, on_devices
from stepwatch.analysis.ranks import Ranks, find_ranks
from stepwatch.analysis.subject import Subject, describe_subjects
from stepwatch.store.reader import StoredProcess, StoredRun
from stepwatch.store.records import SpanTotals

if TYPE_CHECKING:
    from stepwatch.analysis.across.compare import Comparison
    from stepwatch.analysis.across.digest import Digest


class Everyone(NamedTuple):
    """What all ranks come to, where only a few of them are read in full."""

    comparison: "Comparison"
    spans: dict[str, SpanTotals]
    trainers: list[StoredProcess]
    outline: StoredRun


@dataclass(frozen=True)
class Study:
    run: StoredRun
    everyone: Everyone | None = None

    @cached_property
    def ranks(self) -> Ranks:
        return find_ranks(self.run.processes)

    @cached_property
    def steady(self) -> Ranks:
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
    def paced(self) -> Ranks:
        """The steady loops, with their steps on the device's timeline where there is one."""
        return on_devices(self.steady, self.steady_devices)

    @cached_property
    def subjects(self) -> list[Subject]:
        """Without the steps that windows slowed."""
        return describe_subjects(self.run, self.steady, self.steady_devices)

    @cached_property
    def digests(self) -> "list[Digest]":
        from stepwatch.analysis.across.digest import digest_of

        devices = iter(self.devices)
        return [
            digest_of(rank, rest, [next(devices) for _ in rank])
            for rank, rest in zip(self.ranks.ranks, self.paced.ranks, strict=True)
        ]

    @cached_property
    def comparison(self) -> "Comparison | None":
        """None for a job of one rank."""
        if self.everyone:
            return self.everyone.comparison
        if all(each.info.world_size == 1 for each in self.trainers):
            return None
        from stepwatch.analysis.across.compare import Comparison

        return Comparison(self.digests)
