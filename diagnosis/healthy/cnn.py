"""A residual CNN with a light flip augmentation and a running accuracy."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Pictures(Dataset):
    def __init__(self):
        self.pixels = torch.randn(512, 3, 32, 32)

    def __len__(self):
        return 16 * 150

    def __getitem__(self, index):
        picture = self.pixels[index % 512]
        return picture.flip(2) if random.random() < 0.5 else picture, index % 10


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x):
        return F.relu(x + self.norm(self.conv(x)))


def main():
    torch.set_num_threads(1)
    net = nn.Sequential(
        nn.Conv2d(3, 48, 3, 2, 1),
        Block(48),
        Block(48),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(48, 10),
    )
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
    correct = 0
    for pictures, labels in DataLoader(Pictures(), batch_size=16, shuffle=True):
        logits = net(pictures)
        optimizer.zero_grad()
        F.cross_entropy(logits, labels).backward()
        optimizer.step()
        correct += (logits.argmax(1) == labels).sum().item()
    print(correct, "correct")


if __name__ == "__main__":
    main()
