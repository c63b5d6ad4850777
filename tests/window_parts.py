"""What the tests of windows share."""

import json

import pytest
import torch

import stepwatch


def plan(wait=0, warmup=1, active=2, repeat=1, **others):
    return stepwatch.schedule(wait=wait, warmup=warmup, active=active, repeat=repeat, **others)


def events_in(path):
    trace = json.loads(path.read_bytes().decode(), parse_constant=pytest.fail)
    return [event for event in trace["traceEvents"] if event["ph"] == "X"]


def names_in(path):
    return [event["name"] for event in events_in(path)]


def calls(averages):
    return {each.key: each.count for each in averages}


class Trainer:
    def __init__(self, model=None):
        self.model = model or torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)

    def batches(self, count, **options):
        return torch.utils.data.DataLoader(torch.randn(2 * count, 4), batch_size=2, **options)

    def backward(self, x=None):
        self.model(torch.ones(2, 4) if x is None else x).sum().backward()

    def step(self, x=None):
        self.backward(x)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def fit(self, count, accumulation=1):
        for index, x in enumerate(self.batches(count), 1):
            (self.backward if index % accumulation else self.step)(x)


def is_kineto_off():
    return not (torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled)
