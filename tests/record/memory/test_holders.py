"""Searches for holders, in real objects."""

import collections
import functools
import gc
import inspect
import sys
import threading
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from memory_parts import SHOWS_SAVED_TENSORS
from torch import nn
from torchmetrics import CatMetric

from stepwatch.record.memory import holders, roots
from stepwatch.record.memory.frames import callers, variables_of
from stepwatch.record.memory.holders import HolderFinder
from stepwatch.record.memory.walk import NamedObject, Walk
from stepwatch.store.memory_records import MemoryLevel

MB = 1_000_000
SHAPES = {}


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    """As if this were the only script, on a machine that is never slow."""
    monkeypatch.setattr(holders, "_WALK_S", 60)
    monkeypatch.setattr(holders, "_OTHERS_S", 60)
    monkeypatch.setattr(roots, "own_globals", lambda frames, modules: [globals()])


def megabyte():
    return torch.ones(MB // 4)


def shape(holder, contents="tensors"):
    """Each is a loop that calls `look` once a step, and gains a megabyte at the marked line."""
    return lambda function: SHAPES.setdefault(function.__name__, (function, holder, contents))[0]


def search(finder, grown_bytes=0):
    frames = [each for each in callers(sys._getframe(1)) if each.f_code.co_filename == __file__]
    return finder.search(frames, MemoryLevel(0, 0, 0), grown_bytes)


def growth_in(loop, grown_bytes=0):
    """The holders that grew in the last steps."""
    finder, found, steps = HolderFinder(), [], iter(range(1000))

    def look():
        if next(steps) in (4, 9, 19, 24, 39):
            found[:] = search(finder, grown_bytes).holders

    loop(look)
    return [each for each in found if not each.is_on_device]


@shape("outputs")
def a_local_list(look):
    outputs = []
    for _ in range(40):
        output = megabyte()
        outputs.append(output)  # here
        look()


class Logger:
    __slots__ = ("rows",)

    def __init__(self):
        self.rows = {}

    def log(self, step, values):
        self.rows[step] = {"values": values}  # here


@shape("Logger.rows", "arrays")
def a_slot_of_an_item(look):
    callbacks = [object(), Logger()]
    for step in range(40):
        callbacks[1].log(step, np.ones(MB // 8))
        look()


@shape("by_class")
def lists_that_grow_inside_a_dict_that_does_not(look):
    by_class = collections.defaultdict(list, {key: [] for key in range(5)})
    for step in range(40):
        by_class[step % 5].append(megabyte())  # here
        look()


@shape("corners", "views")
def small_views_of_large_tensors(look):
    corners = []
    for _ in range(40):
        corners += [megabyte()[:1]]  # here
        look()


@shape("rows", "arrays")
def many_views_of_each_array(look):
    rows = []
    for _ in range(40):
        rows.extend(np.ones((500, 250)).copy())  # here
        look()


@shape("pieces")
def more_new_items_than_are_sampled(look):
    pieces = []
    for _ in range(40):
        pieces.extend(torch.ones(MB // 80) for _ in range(20))  # here
        look()


@shape("history")
def a_list_whose_length_is_only_looked_at(look):
    history = []
    for _ in range(40):
        look()
        history.append(megabyte())  # here
        if len(history) < 10:
            continue
        history[-1].add_(1)


@shape("models")
def models_of_many_objects(look):
    models = []
    for _ in range(40):
        models.append(nn.Sequential(nn.Linear(460, 460), *[nn.ReLU() for _ in range(60)]))  # here
        look()


@shape("texts", "objects")
def strings(look):
    texts = set()
    for step in range(40):
        texts.update(f"{step:0470}{at:0470}" for at in range(1000))  # here
        look()


@shape("joined")
def a_tensor_that_is_joined(look):
    joined = torch.ones(0)
    for _ in range(40):
        joined = torch.cat([joined, megabyte()])  # here
        look()


@shape("table", "arrays")
def a_table_that_is_joined(look):
    table = pd.DataFrame({"x": [0.0]})
    for _ in range(40):
        table = pd.concat([table, pd.DataFrame({"x": np.ones(MB // 8)})], ignore_index=True)  # here
        look()


@shape("total", "graphs")
def a_sum_that_keeps_its_graphs(look):
    weight, total = torch.ones(1, requires_grad=True), 0
    for _ in range(40):
        total = 0.9 * total + (weight * megabyte()).sum()  # here
        look()


def evaluate(model, collected):
    collected.update(megabyte())  # here


@shape("metric.value")
def a_metric_that_is_passed_to_a_function(look):
    metric = CatMetric()
    for _ in range(40):
        evaluate(None, metric)
        look()


@shape("metric.value")
def a_metric_whose_call_copies_its_state(look):
    metric, emptied = CatMetric(), []
    for _ in range(40):
        before = metric.value
        metric(megabyte())  # here
        before.clear(), emptied.append(before)  # so that no new list gets an old one's address
        look()


@shape("load")
def a_cache(look):
    @functools.cache  # here
    def load(key):
        return megabyte()

    for step in range(40):
        load(step)
        look()


class Recording(nn.Identity):
    def forward(self, x):
        self.seen.append(torch.ones(MB // 16))  # here


@shape("Recording.seen")
def the_same_attribute_of_each_layer(look):
    model = nn.Sequential(*[Recording() for _ in range(4)])
    for layer in model:
        layer.seen = []
    for _ in range(40):
        model(None)
        look()


class Turn:
    def __init__(self):
        self.pixels = megabyte()
        self.show = lambda: self.pixels  # here


@shape("Turn.pixels")
def cycles(look):
    for _ in range(40):
        Turn()
        look()


@pytest.mark.parametrize("name", SHAPES)
def test_the_holder_its_size_and_its_line(name, no_collections):
    loop, holder, contents = SHAPES[name]
    (found,) = growth_in(loop)
    assert (found.name, found.contents, found.capacity_bytes) == (holder, contents, None)
    if contents != "graphs" or SHOWS_SAVED_TENSORS:
        assert found.size_bytes == pytest.approx(40 * MB, rel=0.15)
    assert "# here" in inspect.getsourcelines(sys.modules[__name__])[0][found.place.line - 1]


def test_a_librarys_global_is_found_once_nothing_else_explains_the_growth(monkeypatch):
    monkeypatch.setattr(np, "figures", [], raising=False)

    def loop(look):
        for _ in range(40):
            np.figures.append(megabyte())
            look()

    assert "numpy.figures" in [each.name for each in growth_in(loop, 20 * MB)]


def a_larger_batch_each_step(look):
    for step in range(40):
        batch = [torch.ones(step, MB // 4)] * 2
        batch = [each.clone() for each in batch]
        look()


def a_longer_list_of_new_items_each_step(look):
    emptied = []
    for step in range(40):
        outputs = [megabyte() for _ in range(step)]
        look()
        outputs.clear(), emptied.append(outputs)


def a_longer_graph_each_step(look):
    weight = torch.ones(1, requires_grad=True)
    for step in range(40):
        loss = weight * 1
        for _ in range(step):
            loss = loss * megabyte()
        look()


def items_that_share_one_table(look):
    table, indexes = torch.ones(10 * MB), []
    for step in range(40):
        indexes.extend((table, step) for _ in range(100))
        look()


@pytest.mark.parametrize(
    "loop",
    [
        a_larger_batch_each_step,
        a_longer_list_of_new_items_each_step,
        a_longer_graph_each_step,
        items_that_share_one_table,
    ],
)
def test_what_keeps_nothing_is_no_holder(loop):
    assert not [each for each in growth_in(loop) if each.size_bytes > MB]


def test_a_tensor_at_the_same_address_with_another_graph_is_no_holder():
    def loop(look):
        weight, loss = torch.ones(1, requires_grad=True), torch.ones(MB // 4)
        for step in range(40):
            loss.detach_().add_(weight)
            for _ in range(step):
                loss.mul_(megabyte())
            look()

    assert not [each for each in growth_in(loop) if each.size_bytes > MB]


def a_deque(look):
    buffer = collections.deque(maxlen=100)
    for _ in range(40):
        buffer.append(megabyte())
        look()


def a_buffer_of_zeros(look):
    buffer = np.zeros((100, MB), np.uint8)
    for step in range(40):
        buffer[step] = 1
        look()


def a_ring(look):
    buffer = []
    for step in range(40):
        if len(buffer) < 100:
            buffer.append(None)
        buffer[step % 100] = megabyte()
        look()


def a_pool(look):
    buffer = []
    for step in range(40):
        if step < 100:
            buffer.append(megabyte())
        else:
            buffer[step % 100] = megabyte()
        look()


def a_window(look):
    buffer = []
    for _ in range(40):
        buffer.append(megabyte())
        if len(buffer) > 100:
            buffer.pop(0)
        look()


@pytest.mark.parametrize(
    ("loop", "capacity"),
    [(a_deque, 100), (a_buffer_of_zeros, 100), (a_ring, 0), (a_pool, 0), (a_window, 0)],
)
def test_a_holder_that_can_grow_only_so_far(loop, capacity):
    (found,) = growth_in(loop)
    assert (found.name, found.capacity_bytes) == ("buffer", pytest.approx(capacity * MB, rel=0.05))


def test_no_code_of_the_scripts_runs_and_nothing_is_freed_or_kept(no_collections):
    calls = []

    def loud(name):
        return lambda *args, **kwargs: calls.append(name)

    names = "len", "iter", "getitem", "sizeof", "getattr", "eq", "hash", "repr", "bool", "del"
    methods = {f"__{name}__": loud(name) for name in names} | {"items": loud("items")}
    meta = type("Meta", (type,), {x: loud(x) for x in ("__eq__", "__hash__", "__getattr__")})
    kinds = [
        meta("Loud", (base,), methods | {"size": property(loud("size"))})
        for base in (object, list, dict, set, str)
    ]

    class LoudTensor(torch.Tensor):
        __torch_function__ = classmethod(loud("torch_function"))

    weight = torch.ones(1, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, loud("unpack")):
        kept = [[each() for each in kinds], weight * megabyte(), megabyte().as_subclass(LoudTensor)]
    dead = [weakref.ref(Turn()) for _ in range(5)]
    batch = megabyte()
    held = weakref.ref(batch)
    calls.clear()
    finder = HolderFinder()
    for _ in range(3):
        kept.append([megabyte(), *(each() for each in kinds)])
        search(finder, 100 * MB)
    del batch
    assert not calls and held() is None and all(each() for each in dead)


def test_a_frame_is_read_and_left_as_it_was():
    def function(argument):
        def inner():
            return argument, shared

        shared, before = [1], locals()
        later = [2]
        found = variables_of(sys._getframe())
        assert (found["argument"], found["shared"], found["later"]) == ("given", [1], later)
        assert "found" not in found and "later" not in before

    function("given")


def test_threads_that_build_tuples_meanwhile_are_unharmed():
    errors, is_over = [], threading.Event()

    def build():
        while not is_over.is_set():
            try:
                tuple([each] for each in range(5000))
            except SystemError as error:
                errors.append(error)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    (thread := threading.Thread(target=build)).start()
    try:
        for _ in range(5):
            gc.collect(1)
            search(HolderFinder())
    finally:
        is_over.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert not errors


@given(st.sampled_from([list, tuple, collections.deque, dict]), st.integers(1, 3000), st.randoms())
def test_a_sample_of_a_container_gives_about_its_true_size(kind, count, random):
    first, last = random.randint(2000, 8000), random.randint(2000, 8000)
    items = [np.empty(size, np.uint8) for size in np.linspace(first, last, count, dtype=int)]
    true_bytes = sum(each.nbytes for each in items)
    container = dict(enumerate(items)) if kind is dict else kind(items)
    del items
    walk = Walk(60)
    (root,) = walk.measure([NamedObject(None, "variable", "x", container)])
    assert root.size.array_bytes == pytest.approx(true_bytes, rel=0.02)
    assert len(walk.seen) < 300
