"""The market recomputes its indicators over all history each tick; --fixed computes them once."""

import argparse

import gymnasium as gym
import numpy as np
import pandas as pd
import torch
from stable_baselines3 import PPO

WINDOWS = (5, 20, 60)


class Market(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (6,), np.float32)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, returns, precompute):
        self.returns = returns
        self.table = self.indicators() if precompute else None

    def indicators(self):
        columns = {}
        for w in WINDOWS:
            columns[f"mean{w}"] = self.returns.rolling(w).mean()
            columns[f"vol{w}"] = self.returns.rolling(w).std()
        return pd.DataFrame(columns).to_numpy(np.float32)

    def observe(self):
        table = self.indicators() if self.table is None else self.table
        return table[self.day].copy()

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.day = int(self.np_random.integers(100, len(self.returns) - 200))
        self.last_day = self.day + 100
        return self.observe(), {}

    def step(self, action):
        self.day += 1
        profit = float((action - 1) * self.returns.iat[self.day])
        return self.observe(), profit, False, self.day == self.last_day, {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--fixed", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    returns = pd.Series(np.random.default_rng(2).normal(size=16000))
    market = Market(returns, precompute=args.fixed)
    trader = PPO("MlpPolicy", market, n_steps=64, n_epochs=4, seed=2, device="cpu")
    trader.learn(896)
