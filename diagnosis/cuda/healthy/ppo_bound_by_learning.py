"""PPO whose updates keep the GPU busy, with quick environments that step together."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import FEATURES, ActorCritic, clipped_loss, sample


class Drift(gym.vector.VectorEnv):
    num_envs = 256

    def reset(self, *, seed=None, options=None):
        self.places = np.zeros((self.num_envs, FEATURES), np.float32)
        return self.places, {}

    def step(self, actions):
        self.places = 0.9 * self.places + actions[:, None].astype(np.float32)
        ended = np.zeros(self.num_envs, bool)
        return self.places, -self.places[:, 0], ended, ended, {}


envs = Drift()
agent = ActorCritic(width=4096, depth=2)
optimizer = torch.optim.Adam(agent.parameters(), lr=3e-4)
observation, _ = envs.reset(seed=0)

for _ in range(12):
    transitions = []
    for _ in range(16):
        state = torch.as_tensor(observation, device="cuda")
        with torch.no_grad():
            logits, _ = agent(state)
            action = sample(logits)
        observation, reward, *_ = envs.step(action.cpu().numpy())
        transitions.append((state, action, logits, torch.tensor(reward, device="cuda").float()))
    states, actions, old_logits, returns = map(torch.cat, zip(*transitions, strict=True))
    for _ in range(5):
        logits, values = agent(states)
        loss = clipped_loss(logits, values, actions, old_logits, returns)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print(f"final loss {loss.item():.3f}")
