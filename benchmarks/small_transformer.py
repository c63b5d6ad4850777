"""The model that benchmarks of real steps train, on one thread."""

from collections.abc import Callable

import torch

LENGTH, WIDTH = 32, 64


def encoder(layers: int) -> torch.nn.Module:
    torch.set_num_threads(1)
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 4, 128, dropout=0, batch_first=True)
    return torch.nn.TransformerEncoder(layer, layers)


def trainer(layers: int) -> Callable[[torch.Tensor], None]:
    model = encoder(layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def train_on(x: torch.Tensor) -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return train_on


def batch(size: int) -> torch.Tensor:
    return torch.randn(size, LENGTH, WIDTH)
