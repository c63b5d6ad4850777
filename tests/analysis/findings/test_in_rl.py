"""What RL loops are told about their acting and their episodes. The clock is fake."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from loop_parts import Parts

pytestmark = pytest.mark.usefixtures("model_watch")
SEEN = np.ones(4, np.float32)


class Walk(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (4,)), gym.spaces.Discrete(2)

    def __init__(self, tick):
        self.tick = tick

    def reset(self, *, seed=None, options=None):
        return SEEN, {}

    def step(self, action):
        self.tick(0.01)
        return SEEN, 0.0, False, False, {}


def vector(clock, width):
    stepped = gym.vector.SyncVectorEnv([lambda: Walk(clock.tick)] * width)
    stepped.reset()
    return lambda: stepped.step(np.zeros(width, np.int64))


def in_a_list(clock, width):
    walks = [Walk(clock.tick) for _ in range(width)]
    return lambda: [each.step(0) for each in walks]


@torch.no_grad()
def play(parts, step, shapes, turns):
    for _ in range(turns):
        for shape in shapes:
            parts.model(torch.ones(shape))
        step()


def acting_finding(profiler):
    return next(each for each in profiler.report().findings if each.kind == "rollout")


EACH_ALONE = "8 environments are stepped together, but each call acts for one."
BATCH_THEM, STEP_SEVERAL = "Call the model once, on all 8", "Step several environments together"
ACT_FOR_MORE = "Act for more environments"


@pytest.mark.parametrize(
    ("stepper", "width", "shapes", "evidence", "advice"),
    [
        (vector, 8, [(4,)] * 8, EACH_ALONE, BATCH_THEM),
        (vector, 8, [(1, 4)] * 8, EACH_ALONE, BATCH_THEM),
        (vector, 8, [(3, 2, 4)] * 8, EACH_ALONE, BATCH_THEM),  # images, with their channels first
        (vector, 8, [(8, 4)], "acts for 8 environments", ACT_FOR_MORE),
        (vector, 8, [(8, 4)] * 10, "acts for 8 environments", ACT_FOR_MORE),  # a search
        (in_a_list, 8, [(8, 4)], "acts for 8 environments", ACT_FOR_MORE),
        (in_a_list, 1, [(3, 2, 4)], "acts for 1 environment.", STEP_SEVERAL),
        (in_a_list, 4, [(1, 4)], "acts for 1 environment.", STEP_SEVERAL),  # an action is repeated
    ],
)
def test_advice_goes_by_the_models_batch(clock, recorded, stepper, width, shapes, evidence, advice):
    with recorded(sample_rate=0) as profiler:
        parts, step = Parts(clock), stepper(clock, width)
        for _ in range(40):
            play(parts, step, shapes, turns=12)
            parts.train_on(torch.ones(64, 4))
    finding = acting_finding(profiler)
    assert evidence in finding.evidence
    assert finding.advice.startswith(advice)


def test_a_first_evaluation_says_nothing_of_the_rollouts_batch(clock, recorded):
    with recorded(sample_rate=0) as profiler:
        parts, step = Parts(clock), vector(clock, 8)
        play(parts, in_a_list(clock, 1), [(4,)], turns=10)
        for _ in range(30):
            play(parts, step, [(8, 4)], turns=12)
            parts.train_on(torch.ones(64, 4))
    finding = acting_finding(profiler)
    assert "with 8 environments stepped at a time" in finding.evidence
    assert finding.advice.startswith(ACT_FOR_MORE)


def test_learning_from_a_buffer_is_not_taken_for_acting(clock, recorded):
    with recorded(sample_rate=0) as profiler:
        parts, step = Parts(clock), vector(clock, 8)
        for _ in range(10):  # on random actions
            step()
            parts.train_on(torch.ones(64, 4))
        for _ in range(30):
            play(parts, step, [(4,)] * 8, turns=1)
            parts.train_on(torch.ones(64, 4))
    assert EACH_ALONE in acting_finding(profiler).evidence


def episodes(clock, recorded, lengths, backward_ms, *, seed, pace=lambda step: 1):
    """The kinds that are found, on a machine that stops the process for long in one call of 30."""
    chance, number = random.Random(seed), 0

    def run_for(ms):
        clock.tick(ms * pace(number) * chance.uniform(1, 1.3) + 60 * (chance.random() < 1 / 30))

    def work(phase, ms):
        run_for(backward_ms[number] if phase == "backward" else 0.2)

    with recorded(sample_rate=0) as profiler:
        parts, walk = Parts(clock, work), Walk(lambda _: run_for(lengths[number] / 10))
        for number in range(len(lengths)):  # noqa: B007
            walk.step(0)
            parts.train_on(torch.ones(2, 4))
    return {each.kind for each in profiler.report().findings}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "lengths",
    [
        list(range(2, 202)),
        [min(200, 10 + 8 * step) for step in range(200)],
        [2000 if step % 30 == 9 else 20 for step in range(200)],
    ],
    ids=["growing", "soon at their limit", "a few are long"],
)
def test_longer_episodes_are_no_slow_steps_on_a_busy_machine(clock, recorded, lengths, seed):
    kinds = episodes(clock, recorded, lengths, [each / 5 for each in lengths], seed=seed)
    assert kinds.isdisjoint({"slowdown", "spikes"})


@pytest.mark.parametrize("seed", range(5))
def test_a_backward_pass_that_grows_by_itself_is_a_slowdown_on_a_drifting_machine(
    clock, recorded, seed
):
    def pace(step):
        return 1.7 if step > 100 else 1

    growing = [10 + step / 4 for step in range(200)]
    assert "slowdown" in episodes(clock, recorded, [50] * 200, growing, seed=seed, pace=pace)
