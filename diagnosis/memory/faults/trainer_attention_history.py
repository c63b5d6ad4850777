"""Trains a one-block attention classifier with a home-made trainer class.

The trainer's nested history keeps every step's attention maps, where their entropy would do.
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(1000, 96)
        self.attention = nn.MultiheadAttention(96, 4, batch_first=True)
        self.head = nn.Linear(96, 5)

    def forward(self, tokens):
        x = self.embed(tokens)
        mixed, maps = self.attention(x, x, x, average_attn_weights=False)
        return self.head((x + mixed).mean(1)), maps


class Trainer:
    def __init__(self, model, loader):
        self.model = model
        self.loader = loader
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        self.history = {"train": {"loss": {}, "attention": {}}}
        self.global_step = 0

    def train_step(self, tokens, labels):
        logits, maps = self.model(tokens)
        loss = nn.functional.cross_entropy(logits, labels)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        maps = maps.detach()
        if FIXED:
            maps = torch.special.entr(maps).sum(-1).mean().item()
        self.history["train"]["loss"][self.global_step] = loss.item()
        self.history["train"]["attention"][self.global_step] = maps  # leaks
        self.global_step += 1

    def fit(self, epochs):
        for _ in range(epochs):
            for batch in self.loader:
                self.train_step(*batch)


if __name__ == "__main__":
    torch.set_num_threads(1)
    tokens = torch.randint(1000, (1080, 96))
    loader = DataLoader(TensorDataset(tokens, tokens[:, 0] % 5), batch_size=12, shuffle=True)
    trainer = Trainer(Classifier(), loader)
    trainer.fit(epochs=4)
    print("loss", trainer.history["train"]["loss"][trainer.global_step - 1])
