"""Persistent workers do real work, and keep well ahead of the model."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Spectra(Dataset):
    def __len__(self):
        return 16 * 40

    def __getitem__(self, index):
        wave = np.random.default_rng(index).standard_normal((32, 126))
        return np.abs(np.fft.rfft(wave)).astype(np.float32)[None], index % 6


def main():
    torch.set_num_threads(1)
    loader = DataLoader(
        Spectra(),
        batch_size=16,
        shuffle=True,
        num_workers=2,
        multiprocessing_context="fork",
        persistent_workers=True,
    )
    model = nn.Sequential(
        nn.Conv2d(1, 24, 3),
        nn.ReLU(),
        nn.Conv2d(24, 48, 3, 2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(48, 6),
    )
    optimizer = torch.optim.Adam(model.parameters())
    for _epoch in range(4):
        for spectra, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(spectra), labels).backward()
            optimizer.step()


if __name__ == "__main__":
    main()
