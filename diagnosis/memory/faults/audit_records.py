"""Trains a click model on tabular rows and audits its predictions by market.

The audit keeps a dict of Python strings and floats for every example it has ever seen.
"""

import sys
from collections import defaultdict, deque

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
MARKETS = ["br", "de", "fr", "in", "jp", "us"]


class Audit:
    def __init__(self):
        self.by_market = defaultdict((lambda: deque(maxlen=500)) if FIXED else list)

    def record(self, step, users, features, scores):
        for user, row, score in zip(users, features, scores, strict=True):
            entry = {
                "id": f"step-{step:06d}/user-{user:09d}",
                "score": score,
                "verdict": f"predicted click probability {score:.5f}",
                "features": row,
            }
            self.by_market[MARKETS[user % len(MARKETS)]].append(entry)  # leaks

    def summary(self):
        return {market: round(rows[-1]["score"], 3) for market, rows in self.by_market.items()}


def main():
    torch.set_num_threads(1)
    model = nn.Sequential(
        nn.Linear(24, 384), nn.ReLU(), nn.Linear(384, 256), nn.ReLU(), nn.Linear(256, 1)
    )
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.02)
    audit = Audit()
    for step in range(560):
        users, features = torch.randint(10**8, (512,)), torch.randn(512, 24)
        clicked = (features[:, 0] + torch.randn(512) > 1).float()
        logits = model(features).squeeze(1)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, clicked)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        audit.record(step, users.tolist(), features.tolist(), logits.sigmoid().tolist())
    print(audit.summary())


if __name__ == "__main__":
    main()
