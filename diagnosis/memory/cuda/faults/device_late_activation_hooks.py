"""Trains a deep MLP on the GPU, and starts watching for dead units at step 300.

From then on, forward hooks store every activation in a global defaultdict that nothing empties.
"""

import sys
from collections import defaultdict

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
WATCH_FROM, STEPS = 300, 4500
activations = defaultdict(list)


def save_as(name):
    def hook(module, inputs, output):
        if FIXED:
            activations[name].clear()
        activations[name].append(output.detach())  # leaks

    return hook


def dead_units():
    return {name: int((seen[-1].amax(0) == 0).sum()) for name, seen in activations.items()}


def main():
    torch.set_num_threads(1)
    layers = [layer for _ in range(3) for layer in (nn.Linear(1024, 1024), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(1024, 1)).cuda()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for step in range(STEPS):
        if step == WATCH_FROM:
            for name, module in model.named_modules():
                if isinstance(module, nn.ReLU):
                    module.register_forward_hook(save_as(name))
        features = torch.randn(128, 1024, device="cuda")
        loss = nn.functional.mse_loss(model(features), features[:, :1].sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 99:
            print(f"step {step}: loss {loss.item():.3f}, dead units {dead_units()}")


if __name__ == "__main__":
    main()
