"""Follows a run as it goes on, for `stepwatch top`: reads what was added, and analyses it."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from stepwatch.analysis.reports.live import LiveReport, live_of
from stepwatch.analysis.run.recent import RecentSteps, snapshot
from stepwatch.analysis.run.status import training_processes
from stepwatch.loading.many_ranks import overview_of, survey_of
from stepwatch.loading.runs import MANY_RANKS, LoadedRun, load_few_ranks, load_many_ranks, read_job
from stepwatch.store.folder import rank_of_file, token_of_file
from stepwatch.store.reader import StoredProcess, read_on

_WORKERS_KEPT_S = 600  # for which a worker that has ended may have served the latest steps


@dataclass
class _FileProgress:
    """How far one rank file has been read."""

    process: StoredProcess | None = None
    offset: int = 0
    seen: tuple[str, int] | None = None  # the file's name and size
    unread_bytes: int = 0
    is_forgotten: bool = False


class GrowingFiles:
    """Reads rank files again and again, and each time only what has been added."""

    def __init__(self) -> None:
        # By token, which a file keeps when it is renamed.
        self._places: dict[str, _FileProgress] = {}

    @property
    def processes(self) -> list[StoredProcess]:
        found = (each.process for each in self._places.values() if each.process)
        return sorted(found, key=lambda each: each.info.started_at)

    def read_new(self, files: list[Path]) -> Iterator[StoredProcess]:
        """Each process that has written more, by rank, as soon as that is read."""
        for path in sorted(files, key=rank_of_file):
            place = self._places.setdefault(token_of_file(path), _FileProgress())
            try:
                seen = None if place.is_forgotten else (path.name, path.stat().st_size)
            except OSError:  # renamed just now
                continue
            if seen == place.seen or place.is_forgotten:
                if place.process:
                    place.process.unread_bytes = place.unread_bytes
                continue
            place.seen = seen
            place.process, place.offset = read_on(path, place.process, place.offset)
            if process := place.process:
                # Half a frame is no damage while it is still being written.
                place.unread_bytes, process.unread_bytes = process.unread_bytes, 0
                yield process

    def forget(self, process: StoredProcess) -> None:
        self._places[token_of_file(Path(process.file_name))] = _FileProgress(is_forgotten=True)


class LiveReader:
    """Gives a report on the last `seconds` of a run, each time that it is asked."""

    def __init__(self, folders: list[Path], seconds: float) -> None:
        self._folders = folders
        self._files, self._recent = GrowingFiles(), RecentSteps(seconds)

    def look(self) -> LiveReport:
        run, files = read_job(self._folders)
        for process in self._files.read_new(files):
            self._recent.trim(process)
        processes = list(map(snapshot, self._current()))
        by_rank: dict[int, list[StoredProcess]] = {}
        for each in processes:
            by_rank.setdefault(each.info.rank, []).append(each)

        def read(ranks: list[int]) -> list[StoredProcess]:
            return [each for rank in ranks for each in by_rank.get(rank, ())]

        if len(by_rank) > MANY_RANKS:
            loaded = load_many_ranks(overview_of(run, map(survey_of, by_rank.values()), read))
        else:
            loaded = load_few_ranks(replace(run, processes=processes))
        name = _latest_stage(loaded)
        loaded = loaded._replace(stages={name: loaded.stages[name]})
        return live_of(loaded.stages[name], loaded.report(by=None))

    def _current(self) -> list[StoredProcess]:
        """Each rank's latest loop, with the workers that served it lately."""
        processes = self._files.processes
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
                self._files.forget(each)
        return self._files.processes


def _latest_stage(loaded: LoadedRun) -> str:
    """The name of the stage with the newest step."""

    def last_step_at(name: str) -> float:
        loops = loaded.stages[name].ranks.loops
        return max((x.started_at + x.loop.wall_s for x in loops if len(x.loop.step_s)), default=0)

    return max(loaded.stages, key=last_step_at)
