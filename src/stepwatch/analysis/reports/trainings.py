"""The part of a report on each model that a run trains in turn."""

import numpy as np

from stepwatch.analysis.reports.diagnosis import Diagnosis
from stepwatch.analysis.reports.run_analysis import RunAnalysis
from stepwatch.analysis.run.rank_loops import ProcessLoop, Rank
from stepwatch.analysis.run.steps import summarise_steps
from stepwatch.analysis.schema.parts import Training

_Settings = dict[str, bool | int | float | str]


def summarise_trainings(analysis: RunAnalysis, diagnosis: Diagnosis) -> list[Training]:
    """Of the lowest rank, since all ranks train the same ones."""
    loops = zip(analysis.ranks.loops, analysis.paced.loops, analysis.devices, strict=True)
    lowest = min((each.process.info.rank for each in analysis.ranks.loops), default=0)
    groups: dict[object, list[tuple[ProcessLoop, ProcessLoop, float]]] = {}
    for whole, paced, device in sorted(loops, key=lambda each: each[0].started_at):
        if whole.loop.trains and whole.process.info.rank == lowest:
            groups.setdefault(_key(whole, analysis), []).append(
                (whole, paced, (device or whole).loop.wall_s)
            )
    setups_s = {id(each.before): each.total_s for each in analysis.setups}
    trainings = []
    for key, group in groups.items():
        wholes, paceds, walls_s = map(list, zip(*group, strict=True))
        steps, models = summarise_steps([wholes], [paceds]), wholes[0].loop.models
        judged = [
            pair
            for pair in diagnosis.by_loop
            if _key(pair[0], analysis) == key and pair[0].process.info.rank == lowest
        ]
        trainings.append(
            Training(
                steps=int(steps.count),
                median_s=steps.median_s,
                loop_s=sum(walls_s),
                parameters=sum(each.parameters for each in models) or _parameters(wholes[0]),
                p95_s=steps.p95_s,
                samples_per_s=steps.samples_per_s,
                setup_s=setups_s.get(id(wholes[0])),
                settings=_settings(wholes),
                findings=max(judged, key=lambda pair: pair[0].loop.wall_s)[1] if judged else [],
            )
        )
    return trainings


def _key(each: ProcessLoop, analysis: RunAnalysis) -> object:
    """A restart goes on with a training, and any other process has its own."""
    is_restarted = any(process.info.attempt for process in analysis.trainers)
    return each.training, None if is_restarted else each.process.info.id


def _parameters(each: ProcessLoop) -> int | None:
    """For a run of format 1, which does not say what each optimizer was for."""
    optimizers = each.process.optimizers
    return optimizers[0].elements if len(optimizers) == 1 else None


def _settings(loops: Rank) -> _Settings:
    settings: _Settings = {}
    for model in reversed(loops[0].loop.models):
        settings |= model.settings
    if len(sizes := loops[0].loop.step_samples) and (size := round(float(np.median(sizes)))):
        settings["batch_size"] = size
    return settings
