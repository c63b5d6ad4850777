"""The host waits for the busy GPU to put each loss on a progress bar."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips

model = ClipClassifier()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
progress = tqdm(DataLoader(clips(45 * 12, frames=256), batch_size=12, shuffle=True))

for frames, labels in progress:
    frames, labels = frames.cuda(), labels.cuda()
    loss = F.cross_entropy(model(frames), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    progress.set_postfix(loss=f"{loss:.3f}")
