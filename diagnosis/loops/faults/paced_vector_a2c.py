"""A real-time pacing wrapper from the demo is left on in training; --fixed takes it off."""

import sys
import time

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical

torch.set_num_threads(1)
torch.manual_seed(1)


class RealTime(gym.Wrapper):
    def step(self, action):
        time.sleep(0.001)
        return self.env.step(action)


def make():
    cart = gym.make("CartPole-v1")
    return cart if "--fixed" in sys.argv else RealTime(cart)


envs = gym.vector.SyncVectorEnv([make] * 4)
actor = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
critic = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1))
actor_opt = torch.optim.RMSprop(actor.parameters(), 7e-4)
critic_opt = torch.optim.RMSprop(critic.parameters(), 2e-3)

obs, _ = envs.reset(seed=1)
for update in range(130):
    trace = []
    for _ in range(6):
        x = torch.as_tensor(obs)
        dist = Categorical(logits=actor(x))
        action = dist.sample()
        obs, reward, terminated, truncated, _ = envs.step(action.numpy())
        alive = torch.as_tensor(~(terminated | truncated))
        trace.append((dist.log_prob(action), critic(x)[:, 0], torch.tensor(reward).float(), alive))
    ret = critic(torch.as_tensor(obs))[:, 0].detach()
    actor_loss = critic_loss = 0.0
    for logp, value, reward, alive in reversed(trace):
        ret = reward + 0.99 * alive * ret
        actor_loss = actor_loss - (logp * (ret - value.detach())).mean()
        critic_loss = critic_loss + (ret - value).pow(2).mean()
    actor_opt.zero_grad()
    actor_loss.backward()
    actor_opt.step()
    critic_opt.zero_grad()
    critic_loss.backward()
    critic_opt.step()
    if update % 40 == 0:
        print(update, critic_loss.item())
envs.close()
