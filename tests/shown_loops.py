"""Tiny RL, sweep and inference loops on the fake clock, for the tests of how those are shown."""

import numpy as np
import torch
from loop_parts import Parts


def ppo(clock, environments=1, rollouts=6, environment_ms=1):
    """A rollout acts for 3 ms and steps the environments, 20 times. 5 updates of 10 ms follow."""
    import gymnasium

    class Environment(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 1, (4,))
        action_space = gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return np.ones(4, np.float32), {}

        def step(self, action):
            clock.tick(environment_ms)
            return np.ones(4, np.float32), 0.0, False, False, {}

    parts, stepped = Parts(clock), gymnasium.vector.SyncVectorEnv([Environment] * environments)
    observations, _ = stepped.reset()
    for _ in range(rollouts):
        for _ in range(20):
            with torch.no_grad():
                parts.model(torch.as_tensor(observations))
            observations, *_ = stepped.step(np.zeros(environments, np.int64))
        for _ in range(5):
            parts.train_on(torch.ones(4 * environments, 4))


def sweep(clock, steps, prepare=None, data_ms=None):
    """A training for each count of steps, with a learning rate of its own."""
    for number, count in enumerate(steps):
        (prepare or clock.tick)(100)
        parts = Parts(clock)
        parts.model = parts.new_model()
        parts.optimizer = type(parts.optimizer)(parts.model.parameters(), lr=(number + 1) / 100)
        for x in parts.loader(count, data_ms=data_ms[number] if data_ms else 7):
            parts.train_on(x)


def serve(clock, slow_ms=0):
    """Two hundred requests of 3 ms, of which every fortieth takes `slow_ms` longer."""
    model = Parts(clock).model
    for number in range(200):
        with torch.no_grad():
            model(torch.ones(2, 4))
            clock.tick(slow_ms * (number % 40 == 20))
