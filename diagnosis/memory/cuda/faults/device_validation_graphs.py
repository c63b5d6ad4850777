"""Trains a transformer encoder on the GPU, validating every 50 steps.

Validation runs with gradients on and its loss goes into the history as a tensor, which keeps the
activations of every validation batch.
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv


def compute_loss(model, tokens):
    return nn.functional.cross_entropy(model(tokens).mean(1), tokens[:, 0] % 4)


def validate(model, batches):
    model.eval()
    with torch.set_grad_enabled(not FIXED):
        loss = sum(compute_loss(model, tokens) for tokens in batches) / len(batches)  # leaks
    model.train()
    return loss


def main():
    torch.set_num_threads(1)
    model = nn.Sequential(
        nn.Embedding(8000, 512),
        nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True),
        nn.Linear(512, 4),
    ).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    held_out = [torch.randint(8000, (32, 256)).cuda() for _ in range(4)]
    val_losses = []
    for step in range(1, 501):
        loss = compute_loss(model, torch.randint(8000, (32, 256)).cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            val_losses.append(validate(model, held_out))  # leaks
            print(f"step {step}: validation loss {val_losses[-1].item():.3f}")


if __name__ == "__main__":
    main()
