"""A model compiled for static shapes meets a new length now and then. Fixed: one length."""

import sys

import torch
import torch.nn.functional as F
from torch import nn


def main(padded):
    torch.set_num_threads(1)
    torch._dynamo.config.recompile_limit = 64
    model = nn.Sequential(
        nn.Linear(128, 512),
        nn.GELU(),
        nn.LayerNorm(512),
        nn.Linear(512, 512),
        nn.GELU(),
        nn.Linear(512, 128),
    )

    @torch.compile(backend="aot_eager", dynamic=False)
    def reconstruction_loss(frames):
        return F.mse_loss(model(frames), frames)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(200):
        length = 256 if padded else 244 + step // 8
        loss = reconstruction_loss(torch.randn(length, 128))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    main("--fixed" in sys.argv)
