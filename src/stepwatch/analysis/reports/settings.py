"""How a run was set up, as text: to show, and to tell two runs apart."""

import os
import shlex
from collections.abc import Iterator

import numpy as np
from msgspec.structs import asdict

from stepwatch.analysis.reports.run_analysis import RunAnalysis
from stepwatch.analysis.run.loop_data import LoopData
from stepwatch.analysis.schema.run import RunReport
from stepwatch.store.records import Settings
from stepwatch.system.units import count, counted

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


def _of_stepwatch(settings: Settings) -> Iterator[tuple[str, object]]:
    """Those that are not the default."""
    given, usual = ({**asdict(x), **asdict(x.windows)} for x in (settings, Settings()))
    for name, value in given.items():
        if name != "windows" and value != usual[name]:
            yield f"stepwatch's {name}", value
