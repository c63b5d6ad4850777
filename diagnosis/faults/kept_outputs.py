"""Every step's output is kept, about 1 GB in all. Fixed: only its mean is kept."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def main(keep_all):
    torch.set_num_threads(1)
    decoder = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2048))
    optimizer = torch.optim.SGD(decoder.parameters(), lr=0.01)
    target = torch.randn(384, 2048)
    outputs = []
    for codes in DataLoader(torch.randn(4 * 330, 96, 64), batch_size=4):
        output = decoder(codes.flatten(0, 1))
        optimizer.zero_grad()
        F.mse_loss(output.tanh(), target).backward()
        optimizer.step()
        outputs.append(output.detach() if keep_all else output.mean().item())
    print(len(outputs), "outputs")


if __name__ == "__main__":
    main("--fixed" not in sys.argv)
