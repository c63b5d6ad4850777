"""The GPU starves while each clip is smoothed in Python. Fixed: the same filter as a product."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips

FRAMES = 64


class SmoothedClips(Dataset):
    def __init__(self, count, vectorised):
        self.clips = clips(count, FRAMES)
        self.vectorised = vectorised
        self.window = torch.ones(FRAMES, FRAMES).tril().triu(-15) / 16

    def __len__(self):
        return len(self.clips)

    def smooth(self, frames):
        smoothed = []
        for channel in frames.T.tolist():
            averages = []
            for at in range(FRAMES):
                total = 0.0
                for value in channel[max(at - 15, 0) : at + 1]:
                    total += value / 16
                averages.append(total)
            smoothed.append(averages)
        return torch.tensor(smoothed).T

    def __getitem__(self, index):
        frames, label = self.clips[index]
        return self.window @ frames if self.vectorised else self.smooth(frames), label


torch.set_num_threads(1)
model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

for frames, labels in DataLoader(SmoothedClips(48 * 14, "--fixed" in sys.argv), batch_size=14):
    frames, labels = frames.cuda(), labels.cuda()
    loss = F.cross_entropy(model(frames), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
