"""Every episode grows the same few caves again from their seeds; --fixed remembers them."""

import functools
import random
import sys

import torch
from torch import nn

SIZE = 56
MOVES = [(0, 1), (1, 0), (0, -1), (-1, 0)]


def grow_cave(level):
    rng = random.Random(level)
    rock = [[rng.random() < 0.42 for _ in range(SIZE)] for _ in range(SIZE)]
    for _ in range(8):
        smoothed = [row[:] for row in rock]
        for r in range(SIZE):
            for c in range(SIZE):
                walls = 0
                for dr in (-1, 0, 1):
                    for dc in (-1, 0, 1):
                        walls += rock[(r + dr) % SIZE][(c + dc) % SIZE]
                smoothed[r][c] = walls >= 5
        rock = smoothed
    return rock


if "--fixed" in sys.argv:
    grow_cave = functools.cache(grow_cave)


class CaveWorld:
    def reset(self):
        self.rock = grow_cave(random.randrange(4))
        self.r = self.c = SIZE // 2
        self.fuel = 16
        return self.view()

    def view(self):
        rows = self.rock[self.r - 2 : self.r + 3]
        return [float(cell) for row in rows for cell in row[self.c - 2 : self.c + 3]]

    def step(self, move):
        dr, dc = MOVES[move]
        blocked = self.rock[self.r + dr][self.c + dc]
        if not blocked:
            self.r, self.c = self.r + dr, self.c + dc
        self.fuel -= 1
        return self.view(), -1.0 if blocked else float(dc), self.fuel == 0


torch.set_num_threads(1)
torch.manual_seed(3)
random.seed(3)
world = CaveWorld()
brain = nn.Sequential(nn.Linear(25, 64), nn.ReLU(), nn.Linear(64, 4))
optimizer = torch.optim.Adam(brain.parameters(), lr=3e-3)

for episode in range(180):
    view, done = world.reset(), False
    log_probs, rewards = [], []
    while not done:
        scores = brain(torch.tensor(view)).log_softmax(0)
        move = torch.multinomial(scores.exp(), 1).item()
        view, reward, done = world.step(move)
        log_probs.append(scores[move])
        rewards.append(reward)
    to_go = torch.tensor(rewards).flip(0).cumsum(0).flip(0)
    loss = -(torch.stack(log_probs) * (to_go - to_go.mean())).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if episode % 50 == 0:
        print(f"episode {episode}: return {sum(rewards):.1f}")
