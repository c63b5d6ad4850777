"""How a run was set up and what kind of loop it has: to show, and to tell two runs apart."""

import os
import shlex
from collections.abc import Iterator

import numpy as np
from msgspec.structs import asdict

from stepwatch.analysis.reports.run_analysis import RunAnalysis
from stepwatch.analysis.run.loop_data import LoopData
from stepwatch.analysis.schema.parts import Training
from stepwatch.analysis.schema.run import RunReport
from stepwatch.store.records import Settings
from stepwatch.system.units import count, counted, listed

_COMMIT_DIGITS = 12  # which tell commits apart even in a very large repository


def settings_of(analysis: RunAnalysis, report: RunReport) -> dict[str, str]:
    info = report.run
    program, *arguments = info.command or [""]
    found = {
        "command": shlex.join([os.path.basename(program), *arguments]) if program else None,
        "host": info.host,
        "git commit": info.git_commit and info.git_commit[:_COMMIT_DIGITS],
        "ranks": count(report.ranks),
        **info.versions,
        **info.environment,
        **dict(_of_the_loop(analysis.training_loops[0]) if analysis.training_loops else ()),
        **dict(_of_rollouts(report)),
        **dict(_of_trainings(report.trainings)),
        **dict(_of_stepwatch(analysis.run.launches[0].settings) if analysis.run.launches else ()),
        "stepwatch's core": info.core,
    }
    return {name: str(value) for name, value in found.items() if value is not None}


def batch_size(data: LoopData) -> float | None:
    sizes = data.loop.step_samples
    return float(np.median(sizes)) or None if len(sizes) else None


def _of_the_loop(data: LoopData) -> Iterator[tuple[str, object]]:
    size, loop = batch_size(data), data.loop
    yield "samples a step", size and count(size)
    if loop.updates and round(len(loop.step_s) / loop.updates) > 1:
        yield "steps an update", round(len(loop.step_s) / loop.updates)
    yield "cores a rank", data.cores and count(data.cores)
    yield "torch threads", data.torch_threads
    if loader := data.loader:
        yield "dataset", loader.dataset
        yield "num_workers", loader.workers
        yield "pin_memory", loader.pin_memory
        if loader.workers:
            yield "prefetch_factor", loader.prefetch_factor
            yield "persistent_workers", loader.is_persistent
    optimizers = (
        ", ".join(
            [
                each.name,
                counted(each.elements, "parameter"),
                *(f"{name}={value}" for name, value in each.options.items() if value is not None),
            ]
        )
        for each in data.process.optimizers
    )
    yield "optimizer", "; ".join(dict.fromkeys(optimizers)) or None
    yield "torch.compile", "used" if data.process.compiles else None


def _of_rollouts(report: RunReport) -> Iterator[tuple[str, object]]:
    if (environment := report.environment) and environment.at_once:
        yield "environments at once", count(round(environment.at_once, 1))
    if generation := report.generation:
        yield "sequences at once", generation.at_once and count(round(generation.at_once, 1))
        yield "KV cache", "on" if generation.uses_cache else "off"


def _of_trainings(trainings: list[Training]) -> Iterator[tuple[str, object]]:
    """These take the place of the first loop's own, which say nothing of the others."""
    if len(trainings) < 2:
        return
    yield "trainings", count(len(trainings))
    for name, key in (("samples a step", "batch_size"), ("optimizer", "optimizer")):
        if values := {each.settings[key] for each in trainings if key in each.settings}:
            yield name, listed(sorted(values, key=lambda x: (len(str(x)), str(x))))


def _of_stepwatch(settings: Settings) -> Iterator[tuple[str, object]]:
    """Those that are not the default."""
    given, usual = ({**asdict(x), **asdict(x.windows)} for x in (settings, Settings()))
    for name, value in given.items():
        if name != "windows" and value != usual[name]:
            yield f"stepwatch's {name}", value


def is_inference(report: RunReport) -> bool:
    """Whether the steps run a model and train nothing."""
    seconds = {name: phase.total_s for name, phase in report.phases.items()}
    runs_a_model = seconds["forward"] or seconds["rollout"]
    return bool(report.steps.count and runs_a_model) and not (
        report.steps.updates or seconds["backward"]
    )


def is_stepless(report: RunReport) -> bool:
    """Whether the report is on all that the script did, as it has no loop."""
    return not report.steps.count and not any(
        phase.total_s for name, phase in report.phases.items() if name != "other"
    )
