"""The environment follows a scripted policy, and so steps while the GPU is still learning."""

import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import FEATURES, ClipClassifier


class Camera(gym.Env):
    def reset(self, *, seed=None, options=None):
        return np.zeros((64, FEATURES), np.float32), {}

    def step(self, action):
        time.sleep(0.002)
        return np.full((64, FEATURES), action, np.float32), 0.0, False, False, {}


model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
env = Camera()
env.reset()
actions = torch.arange(16, device="cuda") // 4

for _ in range(100):
    seen = []
    for at in range(4):
        seen += [env.step(at)[0]] * 4
    frames = torch.from_numpy(np.stack(seen)).pin_memory().to("cuda", non_blocking=True)
    loss = F.cross_entropy(model(frames), actions)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
