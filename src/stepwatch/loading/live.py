"""Follows a run as it goes on, and analyses its latest steps."""

import time
from dataclasses import replace
from pathlib import Path

from stepwatch.analysis.reports.live import LiveReport, live_of
from stepwatch.analysis.run.recent import RecentSteps, snapshot
from stepwatch.analysis.run.status import training_processes
from stepwatch.loading.many_ranks import overview_of, survey_of
from stepwatch.loading.runs import MANY_RANKS, LoadedRun, of_few, of_many, read_job
from stepwatch.store.follower import Follower
from stepwatch.store.reader import StoredProcess

_WORKERS_KEPT_S = 600


class LiveReader:
    def __init__(self, folders: list[Path], seconds: float) -> None:
        self._folders = folders
        self._follower, self._recent = Follower(), RecentSteps(seconds)

    def look(self) -> LiveReport:
        run, files = read_job(self._folders)
        for process in self._follower.read_new(files):
            self._recent.trim(process)
        processes = list(map(snapshot, self._current()))
        by_rank: dict[int, list[StoredProcess]] = {}
        for each in processes:
            by_rank.setdefault(each.info.rank, []).append(each)

        def read(ranks: list[int]) -> list[StoredProcess]:
            return [each for rank in ranks for each in by_rank.get(rank, ())]

        if len(by_rank) > MANY_RANKS:
            opened = of_many(overview_of(run, map(survey_of, by_rank.values()), read))
        else:
            opened = of_few(replace(run, processes=processes))
        name = _latest_stage(opened)
        opened = opened._replace(stages={name: opened.stages[name]})
        return live_of(opened.stages[name], opened.report(by=None))

    def _current(self) -> list[StoredProcess]:
        """Each rank's latest loop, with the workers that served it lately."""
        processes = self._follower.processes
        latest = {each.info.rank: each for each in training_processes(processes)}
        newest_at = max((each.modified_at for each in processes), default=time.time())
        for each in processes:
            successor = latest.get(each.info.rank, each)
            if each.worker and each.end:
                is_over = newest_at - each.modified_at > _WORKERS_KEPT_S
            else:
                is_over = not each.worker and each.info.started_at < successor.info.started_at
                is_over &= bool(each.end) or each.info.attempt < successor.info.attempt
            if is_over:
                self._follower.forget(each)
        return self._follower.processes


def _latest_stage(opened: LoadedRun) -> str:
    """The one with the newest step."""

    def last_step_at(name: str) -> float:
        loops = opened.stages[name].ranks.loops
        return max((x.started_at + x.loop.wall_s for x in loops if len(x.loop.step_s)), default=0)

    return max(opened.stages, key=last_step_at)
