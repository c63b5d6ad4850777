"""The crane's rope is integrated bead by bead in Python; --fixed integrates it with numpy."""

import random
import sys

import numpy as np
import torch
from torch import nn

FIXED = "--fixed" in sys.argv
BEADS, SUBSTEPS, DT = 400, 25, 0.004


class Crane:
    def restart(self):
        self.x = np.zeros(BEADS)
        self.v = np.zeros(BEADS)
        self.goal = random.uniform(-1, 1)
        self.ticks = 0
        return self.sensors()

    def sensors(self):
        return np.append(self.x[::50], self.goal).astype(np.float32)

    def swing(self):
        x, v = self.x, self.v
        if FIXED:
            for _ in range(SUBSTEPS):
                v[1:-1] += DT * (900 * (x[:-2] - 2 * x[1:-1] + x[2:]) - 0.2 * v[1:-1])
                x += DT * v
            return
        for _ in range(SUBSTEPS):
            for i in range(1, BEADS - 1):
                v[i] += DT * (900 * (x[i - 1] - 2 * x[i] + x[i + 1]) - 0.2 * v[i])
            x += DT * v

    def advance(self, command):
        self.x[0] += 0.05 * (command - 1)
        self.swing()
        self.ticks += 1
        return self.sensors(), -abs(self.x[50] - self.goal), self.ticks >= 60


def make_q():
    return nn.Sequential(
        nn.Linear(9, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 3)
    )


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    q, frozen = make_q(), make_q()
    opt = torch.optim.Adam(q.parameters(), 1e-3)
    crane, memory = Crane(), []
    state = crane.restart()
    for t in range(450):
        if random.random() < max(0.1, 1 - t / 200):
            command = random.randrange(3)
        else:
            with torch.no_grad():
                command = q(torch.from_numpy(state)).argmax().item()
        after, reward, over = crane.advance(command)
        memory.append((state, command, np.float32(reward), after))
        state = crane.restart() if over else after
        if t % 50 == 0:
            frozen.load_state_dict(q.state_dict())
        if len(memory) < 32:
            continue
        columns = zip(*random.sample(memory, 32), strict=True)
        s, a, r, s2 = (torch.from_numpy(np.array(c)) for c in columns)
        with torch.no_grad():
            target = r + 0.97 * frozen(s2).amax(1)
        loss = nn.functional.smooth_l1_loss(q(s).gather(1, a[:, None])[:, 0], target)
        opt.zero_grad()
        loss.backward()
        opt.step()
    print("td loss", loss.item())


if __name__ == "__main__":
    main()
