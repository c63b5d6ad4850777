"""Trains a transformer encoder on padded sequences.

The mask builder is cached on a tensor of lengths. Tensors hash by identity, so the cache never
hits and keeps every mask.
"""

import functools
import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
BATCH, LENGTH, HEADS = 8, 128, 4


@functools.lru_cache(maxsize=2 if FIXED else None)  # leaks
def attention_mask(lengths):
    positions = torch.arange(LENGTH)
    distance = -0.05 * (positions[:, None] - positions).abs()
    padding = positions >= lengths[:, None, None]
    return distance.masked_fill(padding, -1e4).repeat_interleave(HEADS, dim=0)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(500, 64)
        self.block = nn.TransformerEncoderLayer(64, HEADS, 256, dropout=0.0, batch_first=True)
        self.head = nn.Linear(64, 9)

    def forward(self, tokens, lengths):
        mask = attention_mask(lengths)  # leaks
        return self.head(self.block(self.embed(tokens), src_mask=mask))


def main():
    torch.set_num_threads(1)
    model = Tagger()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(400):
        tokens = torch.randint(500, (BATCH, LENGTH))
        lengths = torch.randint(32, LENGTH + 1, (BATCH,))
        real = torch.arange(LENGTH) < lengths[:, None]
        loss = nn.functional.cross_entropy(model(tokens, lengths)[real], tokens[real] % 9)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
