"""What `stepwatch top` shows beside a report on the latest steps."""

from typing import NamedTuple

import numpy as np

from stepwatch.analysis.across.spread import each_rank
from stepwatch.analysis.run_report import Outlier, RunReport
from stepwatch.analysis.study import Study

_COLUMNS, _RANKS = 68, 8


class Live(NamedTuple):
    report: RunReport
    steps: int  # so far
    steps_per_s: float | None
    step_s: list[float]  # the slowest of each few steps
    slowest_ranks: list[Outlier]


def live_of(study: Study, report: RunReport) -> Live:
    loops = [each.loop for rank in study.ranks.ranks[:1] for each in rank]
    step_s = np.concatenate([np.zeros(0), *(loop.step_s for loop in loops)])
    parts = np.array_split(step_s, min(len(step_s), _COLUMNS)) if len(step_s) else []
    grid = study.comparison.grid if study.comparison else None
    return Live(
        report=report,
        steps=sum(loop.earlier_steps for loop in loops) + len(step_s),
        steps_per_s=report.steps.count / report.loop_s if report.loop_s else None,
        step_s=[float(each.max()) for each in parts],
        slowest_ranks=each_rank(grid)[:_RANKS] if grid else [],
    )
