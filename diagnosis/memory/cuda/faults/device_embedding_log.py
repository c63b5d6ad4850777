"""Trains a two-tower retrieval model on the GPU.

The trainer keeps every batch's document embeddings on the device, though it mines negatives from
only the latest few.
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
BATCH, WIDTH, RECENT = 1024, 1536, 4


def tower():
    return nn.Sequential(nn.Linear(256, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)).cuda()


class RetrievalTrainer:
    def __init__(self):
        self.queries, self.documents = tower(), tower()
        parameters = [*self.queries.parameters(), *self.documents.parameters()]
        self.optimizer = torch.optim.AdamW(parameters, lr=1e-4)
        self.negatives = []

    def step(self, queries, documents):
        positives = self.documents(documents)
        candidates = torch.cat([positives, *self.negatives[-RECENT:]])
        scores = self.queries(queries) @ candidates.T
        loss = nn.functional.cross_entropy(scores, torch.arange(BATCH, device="cuda"))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.negatives.append(positives.detach())  # leaks
        if FIXED:
            del self.negatives[:-RECENT]
        return loss.detach()


if __name__ == "__main__":
    torch.set_num_threads(1)
    trainer = RetrievalTrainer()
    for step in range(800):
        documents = torch.randn(BATCH, 256, device="cuda")
        loss = trainer.step(documents + 0.1 * torch.randn_like(documents), documents)
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}")
