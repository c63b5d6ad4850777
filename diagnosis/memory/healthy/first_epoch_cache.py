"""Trains on spectrograms that the dataset computes once; its cache is full after one epoch."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Spectrograms(Dataset):
    def __init__(self, count):
        self.pitches = torch.rand(count)
        self.window = torch.hann_window(510)
        self.cache = {}

    def __len__(self):
        return len(self.pitches)

    def __getitem__(self, index):
        if index not in self.cache:
            wave = torch.sin(self.pitches[index] * torch.arange(16_384))
            spectrum = torch.stft(wave, 510, 128, window=self.window, return_complex=True)
            self.cache[index] = spectrum.abs().log1p().T.contiguous()
        return self.cache[index], int(self.pitches[index] * 10)


def main():
    torch.set_num_threads(1)
    loader = DataLoader(Spectrograms(2000), batch_size=16, shuffle=True)
    model = nn.Sequential(nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for epoch in range(5):
        for frames, labels in loader:
            loss = nn.functional.cross_entropy(model(frames).mean(1), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
