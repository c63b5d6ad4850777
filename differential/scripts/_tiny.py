"""A seeded model, its data, one step of training, and a hash of the weights."""

import hashlib
import time

import torch

torch.manual_seed(0)


def network():
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))


def setup():
    model = network()
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def loader(batches=40, **options):
    return torch.utils.data.DataLoader(torch.randn(batches * 4, 8), batch_size=4, **options)


def loss_of(model, batch):
    time.sleep(0.02)  # makes a loop last long enough for the profiler's background work
    return (model(batch) - 1).square().mean()


def train_on(model, optimizer, batch):
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    optimizer.step()


def print_weights(model):
    values = [tensor.tolist() for tensor in model.state_dict().values()]
    print("weights", hashlib.sha256(repr(values).encode()).hexdigest()[:16], flush=True)
