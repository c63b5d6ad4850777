"""A few steps encode a large preview picture. Fixed: no previews."""

import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader


def write_preview(batch, path):
    sheet = batch.flatten()[torch.randint(batch.numel(), (1700, 1700))]
    Image.fromarray(sheet.mul(16).byte().numpy()).save(path)


def main(previews, folder):
    denoiser = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 3, 3, padding=1)
    )
    optimizer = torch.optim.Adam(denoiser.parameters())
    # Freeing large blocks raises glibc's mmap threshold, which speeds up every later step.
    # Building the data in parts does that for the twin too; otherwise only previews would.
    pictures = torch.cat([torch.rand(32 * 60, 3, 32, 32) for _ in range(4)])
    for step, clean in enumerate(DataLoader(pictures, batch_size=32)):
        loss = F.mse_loss(denoiser(clean + 0.1 * torch.randn_like(clean)), clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if previews and step % 50 == 30:
            write_preview(clean, Path(folder) / f"{step}.png")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        main("--fixed" not in sys.argv, folder)
