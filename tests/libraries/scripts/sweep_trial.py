"""The data and the training that the sweeps share."""

import random
from time import perf_counter

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FEATURES, CLASSES = 64, 4
TRAINING_ROWS, VALIDATION_ROWS = 4096, 512


def prepare_data():
    """Write a table as text and parse it again in Python, which is slow on purpose."""
    draw = random.Random(0)
    lines = [
        ",".join(f"{draw.gauss(0, 1):.5f}" for _ in range(FEATURES))
        for _ in range(TRAINING_ROWS + VALIDATION_ROWS)
    ]
    features = torch.tensor([[float(cell) for cell in line.split(",")] for line in lines])
    labels = features[:, :CLASSES].argmax(dim=1)
    return (
        TensorDataset(features[:TRAINING_ROWS], labels[:TRAINING_ROWS]),
        TensorDataset(features[TRAINING_ROWS:], labels[TRAINING_ROWS:]),
    )


def train(timings, datasets, width, epochs):
    """Train and then validate a new model. Return its accuracy and an entry of "trainings"."""
    with timings.part("setup"):
        training = DataLoader(datasets[0], batch_size=64, shuffle=True)
        validation = DataLoader(datasets[1], batch_size=64)
        model = nn.Sequential(
            nn.Linear(FEATURES, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, CLASSES),
        )
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    model.train()
    start = perf_counter()
    for _ in range(epochs):
        for features, labels in timings.fetching(training):
            optimizer.zero_grad()
            with timings.part("forward"):
                loss = nn.functional.cross_entropy(model(features), labels)
            with timings.part("backward"):
                loss.backward()
            with timings.part("optimizer"):
                optimizer.step()
            timings.mark()
            timings.counts.update(updates=1, batches=1, samples=len(labels))
    entry = {
        "steps": epochs * len(training),
        "loop_s": round(timings.end - start, 6),
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "width": width,
    }

    with timings.part("validation"), torch.no_grad():
        model.eval()
        correct = sum((model(x).argmax(dim=1) == y).sum().item() for x, y in validation)
    return correct / VALIDATION_ROWS, entry
