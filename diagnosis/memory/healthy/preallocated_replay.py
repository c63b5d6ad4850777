"""Trains a DQN with Stable-Baselines3. Its replay buffer is allocated up front with np.zeros, and
the pages become resident as it fills, which takes longer than this run."""

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import DQN


class RadialFeatures(gym.ObservationWrapper):
    def __init__(self, env, count=6000):
        super().__init__(env)
        self.centres = np.random.default_rng(0).normal(0, 0.5, (4, count)).astype(np.float32)
        self.observation_space = gym.spaces.Box(0.0, 1.0, (count,), np.float32)

    def observation(self, state):
        return np.exp(-np.square(self.centres - state[:, None]).sum(0))


if __name__ == "__main__":
    torch.set_num_threads(1)
    agent = DQN(
        "MlpPolicy",
        RadialFeatures(gym.make("CartPole-v1")),
        buffer_size=8000,
        learning_starts=100,
        train_freq=12,
        target_update_interval=500,
        policy_kwargs={"net_arch": [32, 32]},
        device="cpu",
        seed=0,
    )
    agent.learn(total_timesteps=6500)
    print("transitions stored:", agent.replay_buffer.size())
