"""The memory of all of a run's processes, which the checks on memory read."""

from dataclasses import dataclass
from functools import cached_property

from stepwatch.analysis.run.death import Death
from stepwatch.analysis.run.memory.leaks import Copying, Leak, copying_in, leaks_in
from stepwatch.store.reader import StoredProcess


@dataclass(frozen=True)
class JobMemory:
    """A run's memory, over all its stages and trainings, and its death if it has had one."""

    processes: list[StoredProcess]
    death: Death | None

    @cached_property
    def trainers(self) -> list[StoredProcess]:
        return [each for each in self.processes if not each.worker]

    @cached_property
    def leaks(self) -> list[Leak]:
        workers: dict[tuple[str, int], list[StoredProcess]] = {}
        for each in self.processes:
            if each.worker and each.memory_levels:
                workers.setdefault((each.info.id.host, each.info.rank), []).append(each)
        return [
            leak
            for each in self.trainers
            for leak in leaks_in(each, workers.get((each.info.id.host, each.info.rank), []))
        ]

    @cached_property
    def copying(self) -> list[Copying]:
        return list(filter(None, map(copying_in, self.trainers)))

    def rank_of(self, processes: list[StoredProcess]) -> int | None:
        """The rank to name: that of these processes, if it is one of several."""
        ranks = {each.info.rank for each in processes}
        return min(ranks) if len(ranks) == 1 and processes[0].info.world_size > 1 else None
