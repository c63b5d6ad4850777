"""Sampling converts the entire replay memory to an array; --fixed converts only the batch."""

import copy
import sys
from collections import deque

import gymnasium as gym
import numpy as np
import torch
from torch import nn


class Replay:
    def __init__(self, rng):
        self.rows = deque(maxlen=50000)
        self.rng = rng

    def push(self, s, a, r, s2):
        self.rows.append([*s.tolist(), *a.tolist(), float(r), *s2.tolist()])

    def draw(self, n):
        picks = self.rng.integers(len(self.rows), size=n)
        if "--fixed" in sys.argv:
            batch = np.array([self.rows[i] for i in picks], dtype=np.float32)
        else:
            batch = np.array(self.rows, dtype=np.float32)[picks]
        return torch.from_numpy(batch).split([3, 1, 1, 3], dim=1)


def mlp(n_in, *tail):
    return nn.Sequential(nn.Linear(n_in, 128), nn.ReLU(), nn.Linear(128, 1), *tail)


class DDPG:
    def __init__(self):
        self.mu, self.q = mlp(3, nn.Tanh()), mlp(4)
        self.q_target = copy.deepcopy(self.q)
        self.mu_opt = torch.optim.Adam(self.mu.parameters(), 1e-3)
        self.q_opt = torch.optim.Adam(self.q.parameters(), 1e-3)

    def torque(self, s):
        return 2 * self.mu(torch.from_numpy(s)).detach().numpy()

    def learn(self, s, a, r, s2):
        with torch.no_grad():
            y = r + 0.98 * self.q_target(torch.cat([s2, 2 * self.mu(s2)], 1))
        self.q_opt.zero_grad()
        nn.functional.mse_loss(self.q(torch.cat([s, a], 1)), y).backward()
        self.q_opt.step()
        self.mu_opt.zero_grad()
        (-self.q(torch.cat([s, 2 * self.mu(s)], 1)).mean()).backward()
        self.mu_opt.step()
        for slow, fast in zip(self.q_target.parameters(), self.q.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.01)


def run(warmup=8000, steps=800):
    torch.set_num_threads(1)
    torch.manual_seed(9)
    rng = np.random.default_rng(9)
    pendulum, agent, replay = gym.make("Pendulum-v1"), DDPG(), Replay(rng)
    s, _ = pendulum.reset(seed=9)
    for t in range(warmup + steps):
        a = rng.uniform(-2, 2, 1) if t < warmup else agent.torque(s) + rng.normal(0, 0.1, 1)
        s2, r, _, timeout, _ = pendulum.step(a.clip(-2, 2).astype(np.float32))
        replay.push(s, a, r, s2)
        s = pendulum.reset()[0] if timeout else s2
        if t >= warmup:
            agent.learn(*replay.draw(128))


if __name__ == "__main__":
    run()
