"""Trains a language model on sequences that get longer at every step, by a curriculum."""

import torch
from torch import nn

STEPS, VOCABULARY = 44, 8000


class ConvLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 16)
        self.mix = nn.Conv1d(16, 16, 4)
        self.head = nn.Linear(16, VOCABULARY)

    def forward(self, tokens):
        x = nn.functional.pad(self.embed(tokens).transpose(1, 2), (3, 0))
        return self.head(self.mix(x).relu().transpose(1, 2))


def length_at(step):
    return 8 + int(760 * (step / STEPS) ** 3)


def main():
    torch.set_num_threads(1)
    model = ConvLanguageModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(STEPS):
        tokens = torch.randint(VOCABULARY, (8, length_at(step) + 1))
        logits = model(tokens[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
