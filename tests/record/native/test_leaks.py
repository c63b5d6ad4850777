"""Each way through the C modules, with its errors, gives back every reference that it takes."""

import contextlib
import gc
import sys
import threading
import time
import tracemalloc
from collections import UserDict

import numpy as np
import pytest

from stepwatch.record.native import _core as core
from stepwatch.record.native import _stacks
from stepwatch.record.native.events import Event, bits
from stepwatch.record.sampling.frame_layouts import known_layout
from stepwatch.record.spans.span import make_span

pytestmark = pytest.mark.slow

ROUNDS = 150
HOOKS = ("make_span", "on_wake", "on_edge", "grad_enabled", "wrap_closure", "on_step", "on_span")
GIVEN = np.ones(3)
# From Python 3.12 they are immortal, and their counts mean nothing.
CONSTANTS = (None, True, False) if sys.version_info < (3, 12) else ()


def answer(*arguments, **keywords):
    return GIVEN


def fail(*arguments, **keywords):
    raise KeyError(GIVEN)


def fail_at_ends(code, *rest):
    return fail() if code in (Event.FETCH_END, Event.BACKWARD_END) else GIVEN


def nest():
    with core.SpanBase(f"new {time.monotonic()}") as outer, outer, outer:
        assert outer.name


def on_another_thread():
    def leave_open():
        with contextlib.suppress(KeyError):
            core.SpanBase("left open").__enter__()

    thread = threading.Thread(target=leave_open)
    thread.start(), thread.join()


def use_a_sampler():
    sampler = _stacks.Sampler(known_layout(), core.tags)
    sampler.set_period(1000)
    sampler.watch(GIVEN.size, 0)
    thread = threading.Thread(target=sampler.run, args=(sampler.next_turn(),))
    thread.start(), time.sleep(0.0005), sampler.next_turn(), thread.join()
    assert sampler.read_own() and sampler.take()


def fetching(batch):
    return lambda: core.Probe(lambda _: batch, Event.FETCH, fetches=True)(GIVEN)


WAYS = [
    core.start,
    nest,
    on_another_thread,
    *map(fetching, [GIVEN, [None, {"x": GIVEN}], UserDict(x=GIVEN), ([[[GIVEN]]],), "text"]),
    lambda: core.Probe(fail, Event.BACKWARD)(GIVEN),
    lambda: core.Probe(answer, Event.BACKWARD, keyword="train", code_if_false=2)(train=False),
    lambda: core.Probe(answer, 999),
    lambda: core.Probe(answer, Event.CLOSURE).__wrapped__,
    lambda: core.Probe(answer, Event.CLOSURE).absent,
    lambda: core.SpanBase(GIVEN),
    lambda: core.span(GIVEN, sync=True),
    lambda: core.span("not in the cache"),
    lambda: core.before_optimizer(GIVEN, (GIVEN, answer), {"closure": answer}),
    lambda: core.after_optimizer(GIVEN, (GIVEN,), {}),
    lambda: [core.on_gc(stage, {"generation": 2}) for stage in ("start", "stop")],
    lambda: core.mark(Event.STEP, 10**6),
    lambda: core.mark_for(1, Event.STEP, 10**6),
    lambda: core.skip_measuring(10**6),
    lambda: (core.now_ns(), core.get_counts(), core.thread_number(), core.is_recording()),
    core.thread_tags,
    lambda: _stacks.read_stacks({}, set()),
    lambda: _stacks.read_stacks({}, {threading.get_ident()}),
    core.span_names,
    lambda: core.MethodProbe(answer, Event.FETCH).__get__(GIVEN)(),
    lambda: (core.be_patient(1000), core.make_way(), core.be_patient(0)),
    use_a_sampler,
    lambda: _stacks.Sampler(known_layout(), GIVEN),
    lambda: _stacks.globals_at(id(globals())),
    lambda: _stacks.code_of(id(nest), id(nest.__code__)),
    lambda: _stacks.code_under(id(globals()), id(nest.__code__)),
    lambda: core.SpanBase("open at the end").__enter__(),
    core.stop,
    core.drain_spans,
    core.drain_events,
    lambda: core.drain_calls(0),
]


def kept_by(ways):
    """What a round leaves behind: references, and memory in units of the smallest object."""

    def after_rounds():
        for way in ways * ROUNDS:
            with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError, RuntimeError):
                way()
        gc.collect()
        watched = (GIVEN, answer, fail, nest.__code__, core.Probe, core.SpanBase, *CONSTANTS)
        return np.array([*map(sys.getrefcount, watched), tracemalloc.get_traced_memory()[0] // 16])

    tracemalloc.start()
    try:
        counts = [after_rounds() for _ in range(4)]
    finally:
        tracemalloc.stop()
    # The interpreter's caches grow now and then, and a leak every time.
    return np.rint(np.abs(np.diff(counts, axis=0)).min(axis=0) / ROUNDS).tolist()


@pytest.mark.parametrize("hook", [None, answer, fail, fail_at_ends])
def test_nothing_is_kept_or_released_too_often(hook):
    core.watch_edges(bits(*range(32)))
    for name in HOOKS:
        core.set_hook(name, hook if hook is not fail_at_ends or name == "on_edge" else None)
    try:
        assert set(kept_by(WAYS)) == {0}
    finally:
        core.watch_edges(0)
        for name in HOOKS:
            core.set_hook(name, make_span if name == "make_span" else None)


@pytest.mark.parametrize("make", [lambda: GIVEN, object])
def test_a_leak_would_be_seen(make):
    kept = []
    assert any(kept_by([lambda: kept.append(make())]))
