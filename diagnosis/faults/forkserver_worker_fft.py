"""A forkserver worker resamples a long recording for each clip. Fixed: no resampling."""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


def resample(wave):
    return np.fft.irfft(np.fft.rfft(wave)[: len(wave) // 4 + 1])


class Clips(Dataset):
    def __init__(self, resampled):
        self.resampled = resampled
        self.wave = None

    def __len__(self):
        return 8 * 140

    def __getitem__(self, index):
        if self.wave is None:
            self.wave = np.random.randn(200_000)
        wave = self.wave if self.resampled else resample(self.wave)
        return wave[None, index : index + 1024].astype(np.float32), index % 5


def run(resampled):
    clips = DataLoader(
        Clips(resampled), batch_size=8, num_workers=1, multiprocessing_context="forkserver"
    )
    net = nn.Sequential(
        nn.Conv1d(1, 32, 9),
        nn.ReLU(),
        nn.Conv1d(32, 32, 9, 2),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(32, 5),
    )
    optimizer = torch.optim.RMSprop(net.parameters(), lr=1e-3)
    for audio, speaker in clips:
        optimizer.zero_grad()
        F.cross_entropy(net(audio), speaker).backward()
        optimizer.step()


if __name__ == "__main__":
    torch.set_num_threads(1)
    run("--fixed" in sys.argv)
