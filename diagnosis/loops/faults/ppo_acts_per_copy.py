"""The agent is asked once for each of 32 environments; --fixed asks it once for all of them."""

import sys

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical

N_ENVS, HORIZON = 32, 16


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(4, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh())
        self.pi = nn.Linear(128, 2)
        self.v = nn.Linear(128, 1)

    def forward(self, x):
        h = self.trunk(x)
        return self.pi(h), self.v(h).squeeze(-1)

    @torch.no_grad()
    def act(self, x):
        logits, value = self(x)
        dist = Categorical(logits=logits)
        action = dist.sample()
        return action, dist.log_prob(action), value


def collect(agent, envs, obs, batched):
    rows = []
    for _ in range(HORIZON):
        x = torch.tensor(obs)
        if batched:
            action, logp, value = agent.act(x)
        else:
            action, logp, value = map(torch.stack, zip(*map(agent.act, x), strict=True))
        obs, reward, ended, cut, _ = envs.step(action.numpy())
        rows.append((x, action, logp, value, torch.tensor(reward), torch.tensor(~(ended | cut))))
    x, action, logp, value, reward, alive = map(torch.stack, zip(*rows, strict=True))
    returns = torch.zeros_like(value)
    running = agent.act(torch.tensor(obs))[2]
    for t in reversed(range(HORIZON)):
        returns[t] = running = reward[t] + 0.99 * alive[t] * running
    return obs, [t.flatten(0, 1) for t in (x, action, logp, returns, returns - value)]


def improve(agent, optimizer, x, action, old_logp, returns, advantage):
    for _ in range(4):
        for idx in torch.randperm(len(x)).chunk(4):
            logits, value = agent(x[idx])
            ratio = (Categorical(logits=logits).log_prob(action[idx]) - old_logp[idx]).exp()
            gain = torch.min(ratio * advantage[idx], ratio.clamp(0.8, 1.2) * advantage[idx])
            loss = 0.5 * (value - returns[idx]).pow(2).mean() - gain.mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


def main():
    torch.set_num_threads(1)
    torch.manual_seed(4)
    envs = gym.make_vec("CartPole-v1", N_ENVS, vectorization_mode="vector_entry_point")
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), 3e-4)
    obs, _ = envs.reset(seed=4)
    for _ in range(20):
        obs, batch = collect(agent, envs, obs, batched="--fixed" in sys.argv)
        improve(agent, optimizer, *batch)


if __name__ == "__main__":
    main()
