"""Trains a Q-network to catch a falling ball. The replay memory is a deque with a maximum length,
which it reaches two thirds of the way through."""

import random
from collections import deque, namedtuple

import torch
from torch import nn

Transition = namedtuple("Transition", "frame action reward next_frame done")
SIZE = 96


class Catch:
    def reset(self):
        self.row, self.column, self.paddle = 0, random.randrange(12), 6
        return self.render()

    def render(self):
        frame = torch.zeros(12, 12)
        frame[self.row, self.column] = frame[-1, self.paddle] = 1.0
        return frame.repeat_interleave(SIZE // 12, 0).repeat_interleave(SIZE // 12, 1)

    def step(self, action):
        self.paddle = min(11, max(0, self.paddle + action - 1))
        self.row += 1
        done = self.row == 11
        return self.render(), float(done and self.paddle == self.column), done


class Agent:
    def __init__(self):
        self.q = nn.Sequential(nn.Flatten(), nn.Linear(SIZE**2, 24), nn.ReLU(), nn.Linear(24, 3))
        self.optimizer = torch.optim.RMSprop(self.q.parameters(), lr=1e-4)
        self.memory = deque(maxlen=7000)

    @torch.no_grad()
    def act(self, frame):
        return random.randrange(3) if random.random() < 0.5 else self.q(frame[None]).argmax().item()

    def learn(self):
        batch = Transition(*zip(*random.choices(self.memory, k=32), strict=True))
        with torch.no_grad():
            future = self.q(torch.stack(batch.next_frame)).amax(1) * ~torch.tensor(batch.done)
        values = self.q(torch.stack(batch.frame))[range(32), list(batch.action)]
        loss = nn.functional.smooth_l1_loss(values, torch.tensor(batch.reward) + 0.95 * future)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()


if __name__ == "__main__":
    torch.set_num_threads(1)
    env, agent, caught = Catch(), Agent(), 0.0
    for _ in range(950):
        frame, done = env.reset(), False
        while not done:
            action = agent.act(frame)
            next_frame, reward, done = env.step(action)
            agent.memory.append(Transition(frame, action, reward, next_frame, done))
            frame = next_frame
        caught += reward
        agent.learn()
    print("caught", caught)
