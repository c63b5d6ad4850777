"""How much slower PPO is with everything on, when an environment's step takes 20 µs.

As in real_step.py, two copies take turns on one core, and change roles halfway. A turn is one
rollout and its updates, and every turn counts, from the first.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from real_step import slowdown
from results import Result
from torch import nn
from turns import Turns, leave_original_pages_behind, read_halves, save_half

import stepwatch

ROUNDS, TURNS = 6, 100
STEP_S, ROLLOUT, EPOCHS, MINIBATCHES = 20e-6, 128, 4, 4
# Each with its number of environments.
KINDS = {"one gymnasium environment": 1, "a SyncVectorEnv of 8": 8, "a hand-written one": 1}


class Simulator:
    def __init__(self, work: int) -> None:
        self.work, self.state = work, np.zeros(4, np.float32)

    def advance(self, action: int) -> tuple[np.ndarray, float]:
        position = 0.0
        for _ in range(self.work):
            position = position * 0.5 + action
        self.state = self.state * 0.9 + position * 0.01
        return self.state, position


class Environment(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (4,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, work: int) -> None:
        self.simulator = Simulator(work)

    def reset(self, *, seed=None, options=None):
        return self.simulator.state, {}

    def step(self, action):
        return *self.simulator.advance(int(action)), False, False, {}


def _work_for_a_step() -> int:
    def step_s(work: int) -> float:
        simulator = Simulator(work)
        return min(timeit.repeat(lambda: simulator.advance(1), number=20, repeat=5)) / 20

    return min(range(50, 1500, 25), key=lambda work: abs(step_s(work) - STEP_S))


def _stepper(kind: str, work: int) -> Callable[[np.ndarray], tuple]:
    def wrapped() -> gym.Env:
        wrappers = gym.wrappers
        return wrappers.RecordEpisodeStatistics(wrappers.OrderEnforcing(Environment(work)))

    if "hand" in kind:
        simulator = Simulator(work)
        return lambda actions: simulator.advance(int(actions[0]))
    if KINDS[kind] > 1:
        (environments := gym.vector.SyncVectorEnv([wrapped] * KINDS[kind])).reset()
        return lambda actions: environments.step(actions)
    (environment := wrapped()).reset()
    return lambda actions: environment.step(actions[0])


def _learner(kind: str, work: int) -> Callable[[], None]:
    def network(outputs: int) -> nn.Module:
        hidden = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
        return nn.Sequential(*hidden, nn.Linear(64, outputs))

    actor, critic, count = network(2), network(1), KINDS[kind]
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-4)
    step, seen = _stepper(kind, work), torch.zeros(ROLLOUT, count, 4)
    actions, chances, values, rewards = torch.zeros(4, ROLLOUT, count)

    def iterate() -> None:
        state = seen[-1].clone()
        for t in range(ROLLOUT):
            with torch.no_grad():
                policy = torch.distributions.Categorical(logits=actor(state))
                action = policy.sample()
                chances[t], values[t] = policy.log_prob(action), critic(state).flatten()
            seen[t], actions[t] = state, action
            observation, reward, *_ = step(action.numpy())
            state, rewards[t] = torch.as_tensor(observation).view(count, 4), torch.tensor(reward)
        advantages = (rewards - values).flatten()
        for _ in range(EPOCHS):
            for rows in torch.randperm(ROLLOUT * count).chunk(MINIBATCHES):
                batch = seen.view(-1, 4)[rows]
                policy = torch.distributions.Categorical(logits=actor(batch))
                ratio = (policy.log_prob(actions.view(-1)[rows]) - chances.view(-1)[rows]).exp()
                gain = torch.min(ratio * advantages[rows], ratio.clamp(0.8, 1.2) * advantages[rows])
                error = critic(batch).flatten() - rewards.view(-1)[rows]
                optimizer.zero_grad()
                (error.square().mean() - gain.mean()).backward()
                optimizer.step()

    return iterate


def _train(scratch: Path, kind: str, goes_first: bool) -> None:
    torch.set_num_threads(1)
    work = _work_for_a_step()
    with stepwatch.profile(scratch / "warm-up", quiet=True):  # so that both heaps are alike
        _learner(kind, work)()
    time.sleep(0.3)

    def half(turns: Turns, has_tool: bool) -> list[float]:
        seconds, cores = [], os.sched_getaffinity(0)
        tool = stepwatch.profile(scratch / "tool" / str(os.getpid()), quiet=True)
        with tool if has_tool else contextlib.nullcontext():
            torch.manual_seed(0)
            iterate = _learner(kind, work)
            os.sched_setaffinity(0, {max(cores)})  # this thread only
            for _ in range(TURNS):
                turns.wait_for_next()
                start = time.perf_counter()
                iterate()
                seconds.append(time.perf_counter() - start)
            turns.wait_for_next()
        assert not has_tool or tool.report().phases["environment"].total_s
        os.sched_setaffinity(0, cores)
        turns.wait_for_next()
        return seconds

    leave_original_pages_behind()
    turns = Turns(goes_first)
    for has_tool in turns.roles(swaps=True):
        save_half(scratch, has_tool, half(turns, has_tool))
    turns.hand_over()
    turns.end()


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    for number, kind in enumerate(KINDS):
        measured = []
        for index in range(ROUNDS):
            (folder := scratch / f"{number}-{index}").mkdir()
            turn = "second" if index % 2 else "first"
            subprocess.run([sys.executable, __file__, folder, kind, turn], check=True)
            measured.append(read_halves(folder))
        turn_s = statistics.median(s for bare, _ in measured for s in bare)
        pace = f"{ROLLOUT * KINDS[kind] / turn_s:,.0f} steps/s"
        share, figure = slowdown(measured, TURNS)
        yield Result(f"PPO, {kind}: bare", pace)
        yield Result(f"PPO, {kind}: slower by", figure, "<= 2%", share <= 0.02)


if __name__ == "__main__":
    _train(Path(sys.argv[1]), sys.argv[2], goes_first=sys.argv[3] == "first")
