"""Trains a GRU language model and tracks one token's logit at the last position.

The tracker's list, a class attribute, gets a tiny slice that keeps all of the step's logits alive.
"""

import sys
from typing import ClassVar

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
VOCABULARY, END = 2000, 2


class EndTokenTracker:
    scores: ClassVar[list] = []

    def add(self, logits):
        score = logits.detach()[:, -1, END]
        self.scores.append(score.tolist() if FIXED else score)  # leaks

    def recent(self):
        return sum(float(sum(batch)) / len(batch) for batch in self.scores[-20:]) / 20


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 96)
        self.rnn = nn.GRU(96, 96, batch_first=True)
        self.head = nn.Linear(96, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens))[0])


def run_epoch(model, optimizer, corpus):
    tracker = EndTokenTracker()
    for tokens in corpus.split(12):
        logits = model(tokens[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        tracker.add(logits)
    print(f"loss {loss.item():.3f}, end token logit {tracker.recent():.3f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    corpus = torch.randint(VOCABULARY, (960, 21))
    model = LanguageModel()
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(4):
        run_epoch(model, optimizer, corpus)
