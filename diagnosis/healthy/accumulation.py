"""Gradient accumulation with clipping and a learning-rate schedule."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

ACCUMULATE = 4


def train(model, loader):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(loader) // ACCUMULATE)
    for index, sequences in enumerate(loader, 1):
        loss = F.mse_loss(model(sequences), sequences.roll(1, 1)) / ACCUMULATE
        loss.backward()
        if index % ACCUMULATE == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    torch.set_num_threads(1)
    layer = nn.TransformerEncoderLayer(128, 4, 256, 0.1, batch_first=True)
    train(nn.TransformerEncoder(layer, 2), DataLoader(torch.randn(8 * 200, 32, 128), batch_size=8))
