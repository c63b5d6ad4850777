"""EvalCallback plays full episodes every 50 steps; --fixed plays them once, at the end."""

import sys

import gymnasium as gym
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.monitor import Monitor

TOTAL = 800

torch.set_num_threads(1)
held_out = Monitor(gym.make("MountainCar-v0"))
held_out.reset(seed=111)
scorer = EvalCallback(
    held_out, n_eval_episodes=5, eval_freq=TOTAL if "--fixed" in sys.argv else 50, verbose=0
)
dqn = DQN(
    "MlpPolicy",
    "MountainCar-v0",
    buffer_size=5000,
    learning_starts=50,
    train_freq=1,
    batch_size=128,
    seed=11,
    device="cpu",
)
dqn.learn(TOTAL, callback=scorer)
print("best mean reward", scorer.best_mean_reward)
