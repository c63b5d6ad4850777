"""`loss.item()` empties the queue, so the GPU idles through the loading that it would have hidden.
Fixed: the loss is summed on the GPU."""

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
        time.sleep(0.002)  # the file server's latency
        return self.clips[index]


def train(model, optimizer, loader, read_each_loss):
    total = 0.0
    for frames, labels in loader:
        frames, labels = frames.cuda(non_blocking=True), labels.cuda(non_blocking=True)
        loss = F.cross_entropy(model(frames), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item() if read_each_loss else loss.detach()
    return total / len(loader)


model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
loader = DataLoader(RemoteClips(50 * 8), batch_size=8, pin_memory=True)
print(f"mean loss {train(model, optimizer, loader, '--fixed' not in sys.argv):.3f}")
