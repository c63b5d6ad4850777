"""PPO on a gymnasium environment that relaxes a rod in Python. Fixed: on arrays."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import FEATURES, ActorCritic, clipped_loss, sample

FIXED = "--fixed" in sys.argv


def relax(heat):
    if FIXED:
        return heat @ SPREAD
    heat = heat.tolist()
    for _ in range(200):
        heat = [(heat[at - 1] + heat[at]) / 2 for at in range(FEATURES)]
    return np.array(heat, np.float32)


class Rod(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (FEATURES,), np.float32)
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.heat = np.zeros(FEATURES, np.float32)
        return self.heat, {}

    def step(self, action):
        self.heat[action] += 1
        self.heat = relax(self.heat)
        return self.heat, -float(self.heat.std()), False, False, {}


ONCE = (np.eye(FEATURES) + np.roll(np.eye(FEATURES), 1, axis=1)) / 2
SPREAD = np.linalg.matrix_power(ONCE, 200).astype(np.float32)
envs = gym.vector.SyncVectorEnv([Rod] * 8)
agent = ActorCritic(width=2048, depth=2)
optimizer = torch.optim.Adam(agent.parameters(), lr=3e-4)
observation, _ = envs.reset(seed=0)

for _ in range(16):
    transitions = []
    for _ in range(32):
        state = torch.as_tensor(observation, device="cuda")
        with torch.no_grad():
            logits, _ = agent(state)
            action = sample(logits)
        observation, reward, *_ = envs.step(action.cpu().numpy())
        transitions.append((state, action, logits, torch.tensor(reward, device="cuda").float()))
    states, actions, old_logits, returns = map(torch.cat, zip(*transitions, strict=True))
    for _ in range(4):
        logits, values = agent(states)
        loss = clipped_loss(logits, values, actions, old_logits, returns)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print(f"final loss {loss.item():.3f}")
