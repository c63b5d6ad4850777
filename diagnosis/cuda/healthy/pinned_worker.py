"""A worker makes the batches, which are pinned and copied without blocking."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips


def main():
    model = ClipClassifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    loader = DataLoader(clips(70 * 32), batch_size=32, shuffle=True, num_workers=1, pin_memory=True)
    for frames, labels in loader:
        frames = frames.to("cuda", non_blocking=True)
        labels = labels.to("cuda", non_blocking=True)
        loss = F.cross_entropy(model(frames), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"final loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
