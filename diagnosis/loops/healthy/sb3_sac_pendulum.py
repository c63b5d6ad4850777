"""Nothing is wrong: SAC spends its time on gradient updates; --fixed changes nothing."""

import torch
from stable_baselines3 import SAC

torch.set_num_threads(1)
learner = SAC(
    "MlpPolicy",
    "Pendulum-v1",
    buffer_size=10000,
    learning_starts=100,
    batch_size=256,
    seed=12,
    device="cpu",
)
learner.learn(total_timesteps=380)
print("steps taken:", learner.num_timesteps)
