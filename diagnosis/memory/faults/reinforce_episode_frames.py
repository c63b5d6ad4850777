"""Trains a CartPole policy from drawn frames with REINFORCE.

Every episode's frames stay in a local dict, so that the best episode can be replayed at the end.
"""

import sys

import gymnasium as gym
import numpy as np
import torch
from torch import nn

FIXED = "--fixed" in sys.argv
SIZE = 128


def draw(state):
    """Draws position, velocity, angle and angular velocity as four bars."""
    frame = np.full((SIZE, SIZE, 3), 0.1, dtype=np.float32)
    for band, value in zip(np.split(frame, 4), np.tanh(3 * state), strict=True):
        band[:, : int((value + 1) * SIZE / 2)] = 1.0
    return frame


def play(env, policy):
    state, _ = env.reset()
    frames, log_probs, done = [], [], False
    while not done:
        frames.append(draw(state))
        pixels = torch.from_numpy(frames[-1][::4, ::2, 0]).flatten()
        choice = torch.distributions.Categorical(logits=policy(pixels))
        action = choice.sample()
        log_probs.append(choice.log_prob(action))
        state, _, terminated, truncated, _ = env.step(action.item())
        done = terminated or truncated
    return frames, torch.stack(log_probs)


def train(total_frames):
    env = gym.make("CartPole-v1", max_episode_steps=30)
    env.reset(seed=0)
    policy = nn.Sequential(nn.Linear(2048, 192), nn.Tanh(), nn.Linear(192, 2))
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-5)
    episodes = {}
    episode = seen = 0
    while seen < total_frames:
        frames, log_probs = play(env, policy)
        returns = torch.arange(len(frames), 0, -1.0)
        loss = -(log_probs * (returns - 10)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        episodes[episode] = {"reward": len(frames), "frames": frames}  # leaks
        if FIXED:
            episodes = dict([max(episodes.items(), key=lambda item: item[1]["reward"])])
        episode += 1
        seen += len(frames)
    return max(episodes.values(), key=lambda entry: entry["reward"])


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("best episode:", train(5600)["reward"])
