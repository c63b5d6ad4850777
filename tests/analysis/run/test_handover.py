"""The cost of passing a batch from a worker, and the machine's speed, as a run shows them."""

import collections
import dataclasses
import time
import weakref

import numpy as np
import pytest
import torch
from loop_parts import Parts
from msgspec.structs import replace
from torch.utils.data import DataLoader

from stepwatch.analysis.run.discovery import find_ranks
from stepwatch.analysis.run.handover import handover_s
from stepwatch.analysis.run.loop_data import gather_loop_data
from stepwatch.analysis.run.resources import USUAL_REFERENCE_S, machine_slowness
from stepwatch.store.reader import read_run


def data_of(profiler):
    run = read_run(profiler.out)
    (data,) = gather_loop_data(run, find_ranks(run.processes), [None])
    return data


def train_on(batches):
    weight = torch.ones(1, requires_grad=True)
    for _ in batches:
        weight.sum().backward()


def loader_of(batch, batches=3):
    return DataLoader(range(batches), collate_fn=lambda _: batch)


@pytest.fixture
def machine(clock, monkeypatch):
    """Makes the reference work take so many times the usual, on the fake clock."""

    def set_slowness(slowness):
        reading_ns = round(slowness * USUAL_REFERENCE_S * 1e9)
        monkeypatch.setattr(
            "stepwatch.record.memory.resources.time_reference_work", lambda: reading_ns
        )

    return set_slowness


def test_the_real_clock_gives_readings_and_the_fake_one_none(recorded, request):
    with recorded() as real:
        train_on(loader_of(0))
    assert all(each.reference_ns > 0 for each in data_of(real).process.resources)
    request.getfixturevalue("clock")
    with recorded() as fake:
        train_on(loader_of(0))
    assert {each.reference_ns for each in data_of(fake).process.resources} == {None}
    assert machine_slowness(data_of(fake).process) == 1


@pytest.mark.parametrize(("slowness", "factor"), [(0.5, 0.5), (1, 1), (3, 3), (100, 4)])
def test_the_estimate_follows_the_machine(machine, recorded, slowness, factor):
    machine(slowness)
    with recorded() as profiler:
        train_on(loader_of((torch.ones(2), torch.ones(2))))
    assert handover_s(data_of(profiler)) == pytest.approx(factor * 1.3e-3, rel=1e-3)


@pytest.mark.parametrize(
    ("tensors", "values", "ms"), [(1, 1, 0.95), (10, 1, 4.1), (1, 5_000_000, 8.95)]
)
def test_the_estimate_follows_the_training_batches(clock, recorded, tensors, values, ms):
    parts, batch = Parts(clock), [torch.empty(values) for _ in range(tensors)]
    with recorded() as profiler:
        for _ in loader_of(batch, batches=12):
            parts.train_on(torch.ones(2, 4))
        with torch.no_grad():
            for _ in loader_of([torch.ones(1) for _ in range(50)]):
                clock.tick(1)
    assert handover_s(data_of(profiler)) == pytest.approx(ms / 1e3, rel=1e-3)


def test_a_run_from_an_early_release_keeps_its_figure(machine, recorded):
    machine(3)
    with recorded() as profiler:
        train_on(loader_of([torch.ones(1) for _ in range(10)]))
    process = (data := data_of(profiler)).process
    process.first_batches.clear()
    process.resources = [replace(each, reference_ns=None) for each in process.resources]
    assert handover_s(data) == 0.0013


def test_a_slow_machine_is_promised_less_by_workers(clock, machine, monkeypatch, recorded):
    monkeypatch.setattr("stepwatch.system.limits.Limits.cores", lambda _: 8.0)
    advice = {}
    for slowness in (0.5, 4):
        machine(slowness)
        with recorded(sample_rate=0) as profiler:
            for x in (parts := Parts(clock)).loader(60, data_ms=3):
                parts.train_on(x)
        (advice[slowness],) = [x.advice for x in profiler.report().findings if x.kind == "input"]
    assert "num_workers=1" in advice[0.5] and "num_workers" not in advice[4]


def spin(cpu_s):
    until_s = time.thread_time() + cpu_s
    while time.thread_time() < until_s:
        pass


@dataclasses.dataclass
class Costly:
    """A batch that takes CPU time to pickle, and to unpickle."""

    sending_s: float
    receiving_s: float

    def __reduce__(self):
        spin(self.sending_s)
        return spin, (self.receiving_s,)


@pytest.mark.process
def test_with_workers_sending_is_measured(recorded):
    def slowly(batches):
        for batch in batches:
            time.sleep(0.03)  # the worker keeps up, and so sends between its fetches
            yield batch

    with recorded() as profiler:
        loader = DataLoader(
            range(12), collate_fn=lambda _: Costly(0.01, 0), num_workers=1, prefetch_factor=1
        )
        train_on(slowly(loader))
    assert 0.007 < handover_s(data_of(profiler)) < 0.03


@pytest.mark.process
def test_with_workers_receiving_is_measured(recorded):
    with recorded() as profiler:
        train_on(DataLoader(range(30), collate_fn=lambda _: Costly(0, 0.02), num_workers=1))
    assert 0.01 < handover_s(data_of(profiler)) < 0.04


def never(*args):
    raise AssertionError("the script's code was called")


class Secretive(dict):
    __iter__ = __len__ = __getattr__ = values = items = never


class Watched(torch.Tensor):
    __torch_function__ = classmethod(never)


@dataclasses.dataclass
class Graph:
    nodes: object
    edges: object
    __getattr__ = never


def cycle():
    (batch := [torch.ones(2)]).append(batch)
    return batch


@pytest.mark.parametrize(
    ("make", "tensors", "size_bytes"),
    [
        (lambda: torch.ones(3, 5, dtype=torch.float16), 1, 30),
        (lambda: Secretive(x=torch.ones(2), y=(torch.ones(1), "name")), 2, 12),
        (lambda: collections.UserDict(ids=torch.ones(4, dtype=torch.int64)), 1, 32),
        (lambda: Graph(torch.ones(2), np.ones(5)), 1, 48),
        (lambda: [torch.ones(2).as_subclass(Watched)] * 2, 1, 8),
        (lambda: torch.eye(100).to_sparse(), 1, 0),
        (lambda: [torch.ones(1) for _ in range(1000)], 255, 1020),
        (cycle, 1, 8),
    ],
)
def test_what_a_batch_holds_is_read_and_never_asked(recorded, capfd, make, tensors, size_bytes):
    with recorded() as profiler:
        train_on(loader_of(make()))
    (seen,) = data_of(profiler).process.first_batches
    assert (seen.tensors, seen.size_bytes) == (tensors, size_bytes)
    assert not capfd.readouterr().err


def test_only_the_first_batch_passes_our_code_and_nothing_is_kept(recorded, no_collections):
    loader = DataLoader(torch.ones(4, 1))
    with recorded():
        unused = weakref.ref(iter(loader)._dataset_fetcher)
        batch = weakref.ref(next(batches := iter(loader)))
        assert batches._dataset_fetcher.collate_fn is loader.collate_fn
        assert unused() is None and batch() is None
