"""Trains on patches of map tiles, read through an lru_cache that fills about halfway through."""

import functools
import random

import numpy as np
import torch
from torch import nn

TILES = 5000


@functools.lru_cache(maxsize=300)
def load_tile(number):
    return np.random.default_rng(number).random((256, 256, 4), dtype=np.float32)


def sample_patches(count):
    tile = load_tile(random.randrange(TILES))
    corners = np.random.randint(0, 240, (count, 2))
    return torch.from_numpy(np.stack([tile[y : y + 16, x : x + 16] for y, x in corners]))


def main():
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Flatten(), nn.Linear(768, 384), nn.ReLU(), nn.Linear(384, 256))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for _ in range(650):
        patches = sample_patches(96)
        loss = nn.functional.mse_loss(model(patches[..., :3]), patches[..., 3].flatten(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.4f}", load_tile.cache_info())


if __name__ == "__main__":
    main()
