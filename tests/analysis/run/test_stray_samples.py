"""A stack that was read as its phase changed says nothing about where a function runs."""

import numpy as np
import pytest
from sample_parts import own

from stepwatch.analysis.run.samples import Samples
from stepwatch.analysis.stacks import Frame, Stack
from stepwatch.store.rows import BACKWARD, ROLLOUT


@pytest.mark.parametrize(
    ("in_rollouts", "in_updates", "counts"),
    [(1, 500, False), (4, 500, False), (100, 5000, True), (1, 0, True), (3, 3, True)],
)
def test_whether_a_function_runs_in_rollouts(in_rollouts, in_updates, counts):
    stacks = [Stack((Frame(*own("main", 1)), Frame(*own(name, 2)))) for name in ("act", "other")]
    stack = np.repeat([0, 1, 1], [400, in_rollouts, in_updates])
    phase = np.repeat([ROLLOUT, BACKWARD], [400 + in_rollouts, in_updates])
    ones = np.ones(len(stack))
    samples = Samples(stacks, stack, ones, ones, phase, ones, ones, ones, [""])
    names = {each.name for each in samples.functions(samples.in_phases(ROLLOUT))}
    assert names == {"main", "act"} | ({"other"} if counts else set())
