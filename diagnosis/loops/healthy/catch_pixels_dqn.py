"""Nothing is wrong: a cheap game feeds a convolutional Q-network; --fixed changes nothing."""

import copy

import numpy as np
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(19)
rng = np.random.default_rng(19)
SIDE, FRAMES, PREFILL = 12, 520, 200


class Catch:
    def reset(self):
        self.row, self.col, self.paddle = 0, rng.integers(SIDE), SIDE // 2
        return self.screen()

    def screen(self):
        pixels = torch.zeros(1, SIDE, SIDE)
        pixels[0, self.row, self.col] = pixels[0, -1, self.paddle] = 1
        return pixels

    def step(self, joystick):
        self.paddle = min(max(self.paddle + joystick - 1, 0), SIDE - 1)
        self.row += 1
        landed = self.row == SIDE - 1
        return self.screen(), float(landed and self.col == self.paddle), landed


online = nn.Sequential(
    nn.Conv2d(1, 32, 3),
    nn.ReLU(),
    nn.Conv2d(32, 32, 3),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(32 * 8 * 8, 128),
    nn.ReLU(),
    nn.Linear(128, 3),
)
target = copy.deepcopy(online).eval()
optimizer = torch.optim.Adam(online.parameters(), 5e-4)
before, after = torch.zeros(2, FRAMES, 1, SIDE, SIDE)
points, ends = torch.zeros(2, FRAMES)
moves = torch.zeros(FRAMES, 1, dtype=torch.long)

game = Catch()
screen = game.reset()
for frame in range(FRAMES):
    if frame < PREFILL or rng.random() < 0.1:
        move = int(rng.integers(3))
    else:
        online.eval()
        with torch.no_grad():
            move = int(online(screen[None]).argmax())
        online.train()
    before[frame], moves[frame] = screen, move
    screen, points[frame], landed = game.step(move)
    after[frame], ends[frame] = screen, landed
    if landed:
        screen = game.reset()
    if frame >= PREFILL:
        i = torch.randint(frame + 1, (96,))
        with torch.no_grad():
            wanted = points[i] + 0.95 * (1 - ends[i]) * target(after[i]).amax(1)
        loss = nn.functional.huber_loss(online(before[i]).gather(1, moves[i])[:, 0], wanted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if frame % 50 == 0:
            target.load_state_dict(online.state_dict())
print("caught", int(points.sum()), "of", int(ends.sum()))
