"""A DataModule's dataset denoises each signal as it is read. Fixed: signals are used as stored."""

import sys
import tempfile

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


def denoise(signal):
    windows = F.pad(signal, (15, 15), mode="reflect").unfold(1, 31, 1)
    return windows.median(2).values


class Recordings(Dataset):
    def __init__(self, count, filtering):
        self.signals = torch.randn(count, 2, 1024)
        self.filtering = filtering

    def __len__(self):
        return len(self.signals)

    def __getitem__(self, index):
        signal = self.signals[index]
        return denoise(signal) if self.filtering else signal, index % 5


class Heartbeats(pl.LightningDataModule):
    def setup(self, stage):
        self.recordings = Recordings(16 * 100, filtering="--fixed" not in sys.argv)

    def train_dataloader(self):
        return DataLoader(self.recordings, batch_size=16, shuffle=True)


class RhythmClassifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv1d(2, 32, 9, 2),
            nn.ReLU(),
            nn.Conv1d(32, 96, 9),
            nn.ReLU(),
            nn.AdaptiveAvgPool1d(1),
            nn.Flatten(),
            nn.Linear(96, 5),
        )

    def training_step(self, batch, batch_idx):
        signals, labels = batch
        return F.cross_entropy(self.net(signals), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=folder)
        trainer.fit(RhythmClassifier(), datamodule=Heartbeats())
