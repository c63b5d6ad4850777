"""Trains an MLP and averages its weights once 300 steps of warm-up are over.

The averaging closure keeps a NumPy copy of the weights for each step instead of a running sum.
"""

import sys

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

FIXED = "--fixed" in sys.argv
WARMUP, STEPS = 300, 700


def make_averager(model):
    snapshots = []
    count = 0

    def update():
        nonlocal count
        count += 1
        weights = parameters_to_vector(model.parameters()).detach().numpy().copy()
        if FIXED and snapshots:
            snapshots[0] += weights
        else:
            snapshots.append(weights)  # leaks

    def apply():
        vector_to_parameters(torch.from_numpy(sum(snapshots) / count), model.parameters())

    return update, apply


def main():
    torch.set_num_threads(1)
    features = torch.randn(8192, 128)
    labels = features[:, :10].argmax(1)
    model = nn.Sequential(
        nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    update_average, apply_average = make_averager(model)
    for step in range(STEPS):
        rows = torch.randint(len(features), (256,))
        loss = nn.functional.cross_entropy(model(features[rows]), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step >= WARMUP:
            update_average()
    apply_average()
    with torch.no_grad():
        print("accuracy", (model(features).argmax(1) == labels).float().mean().item())


if __name__ == "__main__":
    main()
