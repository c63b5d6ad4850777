"""Trains a denoising autoencoder on flattened images.

Every batch of reconstructions goes into a global list, though only the last few are looked at.
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
torch.set_num_threads(1)

images = torch.rand(2048, 3 * 32 * 32)
model = nn.Sequential(nn.Linear(3072, 96), nn.ReLU(), nn.Linear(96, 3072), nn.Sigmoid())
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
losses = []
reconstructions = []

for _epoch in range(19):
    for clean in images.split(64):
        output = model(clean + 0.1 * torch.randn_like(clean))
        loss = nn.functional.mse_loss(output, clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        reconstructions.append(output.detach())  # leaks
        if FIXED:
            del reconstructions[:-4]

preview = torch.cat(reconstructions[-4:])
print(f"loss {losses[-1]:.4f}, preview contrast {preview.std():.4f}")
