"""A slowish loader makes each batch while the GPU is still busy with the one before."""

import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips


class RemoteClips(Dataset):
    def __init__(self, count):
        self.clips = clips(count, frames=256)

    def __len__(self):
        return len(self.clips)

    def __getitem__(self, index):
        time.sleep(0.001)  # the file server's latency
        return self.clips[index]


model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

for frames, labels in DataLoader(RemoteClips(45 * 12), batch_size=12, shuffle=True):
    loss = F.cross_entropy(model(frames.cuda()), labels.cuda())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
