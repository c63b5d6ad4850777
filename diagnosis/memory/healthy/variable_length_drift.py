"""Trains a 1-D CNN on clips padded to the longest of each batch, rounded up to a bucket. Sizes
change from step to step, so resident memory drifts upwards, though the script keeps nothing."""

import random

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset


class Clips(Dataset):
    def __init__(self, count):
        self.lengths = [min(24_000, int(random.lognormvariate(7.6, 0.75))) for _ in range(count)]

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        label = index % 6
        return torch.sin(0.05 * (label + 1) * torch.arange(self.lengths[index])), label


def collate(samples):
    waves, labels = zip(*samples, strict=True)
    batch = pad_sequence(waves, batch_first=True).unsqueeze(1)
    return nn.functional.pad(batch, (0, -batch.shape[-1] % 256)), torch.tensor(labels)


def main():
    torch.set_num_threads(1)
    random.seed(0)
    model = nn.Sequential(
        nn.Conv1d(1, 48, 9, padding=4),
        nn.GroupNorm(4, 48),
        nn.ReLU(),
        nn.Conv1d(48, 32, 4, stride=4),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(32, 6),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for waves, labels in DataLoader(Clips(900), batch_size=6, collate_fn=collate):
        loss = nn.functional.cross_entropy(model(waves), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
