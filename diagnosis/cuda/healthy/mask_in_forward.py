"""A boolean mask in the middle of forward waits for the GPU, which is given more work at once."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, device_batches


class PenalisedClassifier(ClipClassifier):
    def forward(self, frames):
        hidden = self.backbone[:6](frames)
        energy = hidden.square().mean(2)
        loud = energy[frames[..., 0] > 1]
        return self.head(self.backbone[6:](hidden).mean(1)), loud.sum() / energy.numel()


model = PenalisedClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

for frames, labels in device_batches(50, 40):
    logits, penalty = model(frames)
    loss = F.cross_entropy(logits, labels) + 0.01 * penalty
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.3f}")
