"""A model compiled once, on its first step, and run on one shape."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(256)
        self.up, self.down = nn.Linear(256, 1024), nn.Linear(1024, 256)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def main():
    torch.set_num_threads(1)
    model = torch.compile(nn.Sequential(Mixer(), Mixer()), backend="aot_eager")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for patches in DataLoader(torch.randn(8 * 160, 32, 256), batch_size=8):
        optimizer.zero_grad()
        F.mse_loss(model(patches), patches.flip(1)).backward()
        optimizer.step()


if __name__ == "__main__":
    main()
