"""Batches of very different lengths, with a brief validation and a checkpoint each epoch."""

import random
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def make_batches(count):
    return [torch.randint(200, (16, random.randint(12, 96))) for _ in range(count)]


def loss_of(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


@torch.no_grad()
def validate(model, loader):
    model.eval()
    losses = [loss_of(model, tokens).item() for tokens in loader]
    model.train()
    return sum(losses) / len(losses)


def main(folder):
    model = nn.Sequential(
        nn.Embedding(200, 128),
        nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True),
        nn.Linear(128, 200),
    )
    optimizer = torch.optim.AdamW(model.parameters())
    train_loader = DataLoader(make_batches(60), batch_size=None, shuffle=True)
    val_loader = DataLoader(make_batches(5), batch_size=None)
    for epoch in range(3):
        for tokens in train_loader:
            optimizer.zero_grad()
            loss_of(model, tokens).backward()
            optimizer.step()
        print(epoch, validate(model, val_loader))
        torch.save(model.state_dict(), Path(folder) / f"epoch{epoch}.pt")


if __name__ == "__main__":
    random.seed(0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
