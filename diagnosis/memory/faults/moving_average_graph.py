"""Trains a network that upsamples signals, and reports a smoothed signal-to-noise ratio.

The ratio is computed from the live output and never backpropagated, so the moving average chains
every step's graph together with the tensors it saved.
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv


class Smoothed:
    def __init__(self, decay=0.98):
        self.decay = decay
        self.value = 0.0

    def update(self, new):
        self.value = self.decay * self.value + (1 - self.decay) * new  # leaks


def signal_to_noise(output, target):
    return 10 * torch.log10(target.pow(2).mean() / (output - target).pow(2).mean())


def train(steps):
    model = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 2048))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    snr = Smoothed()
    time_axis = torch.linspace(0, 1, 2048)
    for step in range(steps):
        target = torch.sin(60 * torch.rand(128, 1) * time_axis)
        output = model(target[:, ::8])
        loss = nn.functional.l1_loss(output, target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ratio = signal_to_noise(output, target)
        snr.update(ratio.item() if FIXED else ratio)  # leaks
        if step % 100 == 0:
            print(f"step {step}: {snr.value:.2f} dB")


if __name__ == "__main__":
    torch.set_num_threads(1)
    train(420)
