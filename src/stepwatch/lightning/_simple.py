"""Stands in for Lightning's SimpleProfiler."""

import math
import os
import time
from collections import defaultdict
from pathlib import Path

from stepwatch.instrument.torch import compiling
from stepwatch.lightning._base import Profiler, never_started
from stepwatch.record.native.uncompiled import uncompiled_wrapper

_CELL_WIDTH = 15  # as in Lightning's table


class SimpleProfiler(Profiler):
    """Times each action. Under a Trainer, a report and its clock cover one stage."""

    def __init__(
        self,
        dirpath: str | Path | None = None,
        filename: str | None = None,
        extended: bool = True,
        *,
        output_filename: str | Path | None = None,
    ) -> None:
        super().__init__(dirpath, filename, output_filename=output_filename)
        self.current_actions: dict[str, float] = {}
        self.recorded_durations: dict[str, list[float]] = defaultdict(list)
        self.extended = extended
        self.start_time = time.perf_counter()
        self._first_start: float | None = None  # since the last report
        self._reported: dict[str, tuple[int, float]] = {}  # calls, and the last one's time
        self._left_out: dict[str, tuple[int, float]] = {}  # of earlier stages

    @uncompiled_wrapper
    def start(self, action_name: str) -> None:
        if compiling.is_on():
            return
        if action_name in self.current_actions:
            raise ValueError(f"Attempted to start {action_name} which has already started.")
        now = self.current_actions[action_name] = time.perf_counter()
        if self._first_start is None:
            self._first_start = now

    @uncompiled_wrapper
    def stop(self, action_name: str) -> None:
        if compiling.is_on():
            return
        now = time.perf_counter()
        if action_name not in self.current_actions:
            raise never_started(action_name)
        self.recorded_durations[action_name].append(now - self.current_actions.pop(action_name))

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        super().setup(stage, local_rank, log_dir)
        if self._running_trainer():
            self.start_time = self._first_start or time.perf_counter()
            self._left_out = self._reported

    def teardown(self, stage: str | None = None) -> None:
        super().teardown(stage)
        self._first_start = None
        self._reported = {
            name: (len(x), x[-1]) for name, x in self.recorded_durations.items() if len(x)
        }

    def summary(self) -> str:
        elapsed = time.perf_counter() - self.start_time
        sums = [
            (name, len(own), math.fsum(own))
            for name, durations in self.recorded_durations.items()
            if len(own := self._of_this_stage(name, durations))
        ]
        sections: list[list[tuple[str, ...]]]
        if not sums:
            sections = []
        elif self.extended:
            sections = [
                [("Action", "Mean duration (s)", "Num calls", "Total time (s)", "Percentage %")],
                [("Total", "-", str(sum(each[1] for each in sums)), f"{elapsed:.5}", "100 %")],
                [
                    (name, f"{s / n:.5}", str(n), f"{s:.5}", f"{100.0 * s / (elapsed or 1):.5}")
                    for name, n, s in sorted(sums, key=lambda each: -each[2])
                ],
            ]
        else:
            by_mean = sorted(sums, key=lambda each: -each[2] / each[1])
            sections = [
                [("Action", "Mean duration (s)", "Total time (s)")],
                [(name, f"{s / n:.5}", f"{s:.5}") for name, n, s in by_mean],
            ]
        table = _table(sections, max((len(each[0]) for each in sums), default=0))
        return os.linesep.join([self._title(), "", *table, ""])

    def _of_this_stage(self, name: str, durations: list[float]) -> list[float]:
        count, last = self._left_out.get(name, (0, 0.0))
        # Unless the script has cleared them itself.
        return (
            durations[count:]
            if count and list(durations[count - 1 : count]) == [last]
            else durations
        )

    def _on_failure(self, error: BaseException) -> None:
        if "optimizer_step" in self.current_actions:  # Lightning leaves it open if the step raises
            self.stop("optimizer_step")
        super()._on_failure(error)


def _table(sections: list[list[tuple[str, ...]]], name_width: int) -> list[str]:
    def line(name: str, *cells: str) -> str:
        padded = (name.ljust(name_width), *(cell.ljust(_CELL_WIDTH) for cell in cells))
        return "".join(f"|  {each}\t" for each in padded) + "|"

    if not sections:
        return []
    rule = "-" * (len(line(*sections[0][0]).expandtabs()) + len(os.linesep))
    return [rule, *(x for section in sections for x in (*(line(*row) for row in section), rule))]
