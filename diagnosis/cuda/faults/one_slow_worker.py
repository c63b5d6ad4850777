"""The GPU starves while one worker waits for a file server. Fixed: four workers wait at once."""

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
        self.clips = clips(count)

    def __len__(self):
        return len(self.clips)

    def download(self, index):
        time.sleep(0.004)
        return self.clips[index]

    def __getitem__(self, index):
        return self.download(index)


def main(workers):
    model = ClipClassifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    loader = DataLoader(RemoteClips(55 * 16), batch_size=16, num_workers=workers, pin_memory=True)
    for frames, labels in loader:
        frames, labels = frames.cuda(non_blocking=True), labels.cuda(non_blocking=True)
        loss = F.cross_entropy(model(frames), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"final loss {loss.item():.3f}")


if __name__ == "__main__":
    main(4 if "--fixed" in sys.argv else 1)
