"""Trains ever wider MLPs one after another, and keeps only each one's score."""

import torch
from torch import nn


def run_trial(width, features, targets):
    model = nn.Sequential(
        nn.Linear(32, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 / width, fused=True)
    for x, y in zip(features.split(16), targets.split(16), strict=True):
        loss = nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


if __name__ == "__main__":
    torch.set_num_threads(1)
    features = torch.randn(400, 32)
    targets = features[:, :4].sum(1, keepdim=True).sin()
    scores = {}
    for width in (256, 512, 1024, 1536, 2048, 2560, 3072, 4096):
        scores[width] = run_trial(width, features, targets)
        print(f"width {width}: loss {scores[width]:.4f}")
    print("best width", min(scores, key=scores.get))
