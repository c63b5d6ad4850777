"""The C core and its Python twin pass the same tests."""

import gc
import inspect
import itertools
import threading
import weakref
from collections import UserDict

import numpy as np
import pytest
from harness import FakeClock
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwatch.record.native import _core, twin
from stepwatch.record.native.counter import MAX_RULES, Rule, packed
from stepwatch.record.native.events import (
    ALL_THREADS,
    CODE_COUNT,
    END_OF,
    EVENT,
    RAISED,
    Event,
    bits,
)
from stepwatch.record.steps.batches import look_into
from stepwatch.record.steps.definition import LIVE_RULES
from stepwatch.store.records import bucket_middle_ns


@pytest.fixture(params=[_core, twin], ids=["c", "python"])
def core(request):
    module = request.param
    module.set_codes(Event.OPTIMIZER, Event.GC, Event.BACKWARD)
    module.set_hook("look_into", look_into)
    module.start()
    yield module
    module.stop()
    module.watch_edges(0)
    for hook in ("clock", "on_wake", "on_full", "on_edge", "grad_enabled"):
        module.set_hook(hook, None)


@pytest.fixture
def clock(core):
    fake = FakeClock()
    core.set_hook("clock", fake.read)
    return fake


def totals(core):
    return {name: tuple(rest[:4]) for name, *rest in core.drain_spans()}


def logged(core):
    return [(code, detail) for _, detail, code, _ in EVENT.iter_unpack(core.drain_events()[0])]


trees = st.recursive(
    st.integers(0, 10**10),
    lambda children: st.tuples(st.sampled_from("abc"), st.lists(children, max_size=4)),
    max_leaves=25,
)


@given(forest=st.lists(trees, max_size=4))
def test_totals_match_a_walk_of_the_call_tree(core, clock, forest):
    spans = {name: core.SpanBase(name) for name in "abc"}
    expected = {}

    def walk(tree, outer):
        if isinstance(tree, int):
            clock.ns += tree
            return tree
        name, children = tree
        with spans[name]:
            ns = sum(walk(child, outer | {name}) for child in children)
        calls, total, own, longest = expected.get(name, (0, 0, 0, 0))
        own += sum(child for child in children if isinstance(child, int))
        expected[name] = (calls + 1, total + ns * (name not in outer), own, max(longest, ns))
        return ns

    for tree in forest:
        walk(tree, set())
    assert totals(core) == expected


@given(durations=st.lists(st.integers(0, 10**15), min_size=1, max_size=20))
def test_each_call_lands_in_a_bucket_within_the_stated_error(core, clock, durations):
    span = core.SpanBase("a")
    for ns in durations:
        with span:
            clock.ns += ns
    buckets = core.drain_spans()[0][5]
    middles = sorted(bucket_middle_ns(b) for b, calls in buckets.items() for _ in range(calls))
    assert middles == pytest.approx(sorted(durations), rel=0.032)


def test_spans_that_close_out_of_order_count_no_moment_twice(core, clock):
    a, b = core.SpanBase("a"), core.SpanBase("b")
    for action in (a.__enter__, b.__enter__, a.__exit__, b.__exit__):
        action()
        clock.ns += 10
    assert totals(core) == {"a": (1, 20, 10, 20), "b": (1, 20, 20, 20)}


def test_threads_have_their_own_nesting(core, clock):
    outer = core.SpanBase("outer")

    def elsewhere():
        with outer:
            clock.ns += 7

    with outer:
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
    assert totals(core) == {"outer": (2, 14, 14, 7)}


def test_no_call_is_lost_while_threads_race_with_draining(core):
    span = core.SpanBase("a")

    def work():
        for _ in range(20_000):
            with span:
                pass

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    calls = 0
    while any(thread.is_alive() for thread in threads):
        calls += sum(row[1] for row in core.drain_spans())
    assert calls + sum(row[1] for row in core.drain_spans()) == 80_000


def test_ten_thousand_deep(core, clock):
    span = core.SpanBase("a")
    for _ in range(10_000):
        span.__enter__()
        clock.ns += 1
    for _ in range(10_000):
        span.__exit__(None, None, None)
    assert totals(core) == {"a": (10_000, 10_000, 10_000, 10_000)}


def test_a_span_is_counted_only_for_the_time_it_was_recorded(core, clock):
    early, late = core.SpanBase("early"), core.SpanBase("late")
    core.stop()
    with early:
        core.start()
        with late:
            clock.ns += 5
            core.stop()
            clock.ns += 5
    assert totals(core) == {"late": (1, 5, 5, 5)}


def test_an_exception_closes_the_span_and_goes_on(core):
    with pytest.raises(KeyError), core.SpanBase("a"):
        raise KeyError
    assert totals(core)["a"][0] == 1


def test_a_span_that_was_used_can_be_freed(core):
    span = type("Span", (core.SpanBase,), {})("a")
    with span:
        gone = weakref.ref(span)
    core.drain_spans()
    del span
    gc.collect()
    assert gone() is None


def test_a_probe_logs_its_outermost_call(core):
    def countdown(n, *, fail):
        if n:
            return probe(n - 1, fail=fail)
        return 1 / (not fail)

    probe = core.Probe(countdown, Event.CHECKPOINT)
    assert probe(3, fail=False) == 1
    with pytest.raises(ZeroDivisionError):
        probe(3, fail=True)
    begin = (Event.CHECKPOINT, 0)
    assert logged(core) == [begin, (begin[0] + 1, 0), begin, (begin[0] + 1, RAISED)]


def test_a_keyword_picks_the_probes_code(core):
    probe = core.Probe(lambda **_: 0, Event.BACKWARD, keyword="train", code_if_false=Event.GRAD)
    probe(train=False), probe(train=True), probe()
    assert [code for code, _ in logged(core)[::2]] == [Event.GRAD, Event.BACKWARD, Event.BACKWARD]


def test_a_probe_has_its_functions_attributes(core):
    probe = core.Probe(inspect.getdoc, Event.CLOSURE)
    assert probe.__name__ == "getdoc"
    assert inspect.signature(probe) == inspect.signature(inspect.getdoc)
    core.Probe(closure := lambda: None, Event.CLOSURE).calls = 1
    assert closure.calls == 1


def test_a_span_may_end_on_another_thread(core, clock):
    span = core.SpanBase("a").__enter__()
    clock.ns += 3
    thread = threading.Thread(target=span.__exit__)
    thread.start()
    thread.join()
    assert totals(core) == {"a": (1, 3, 3, 3)}


class Hostile:
    def __getattr__(self, name):
        raise RuntimeError(name)


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        (np.ones((5, 2)), 5),
        ((["name"], {"x": np.ones(3)}), 3),
        (UserDict(x=np.ones(4)), 4),
        ([np.float64(1), np.ones(6)], 6),
        ([[[[np.ones(2)]]]], 0),
        ("text", 0),
        (None, 0),
        (Hostile(), 0),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_fetch_logs_the_batchs_size(core, batch, size):
    core.set_hook("grad_enabled", lambda: False)
    assert core.Probe(lambda _: batch, Event.FETCH, fetches=True)(core) is batch
    assert logged(core) == [(Event.FETCH, id(core)), (Event.FETCH_END, size << 2 | 1)]


def test_it_wakes_once_and_not_for_a_collection(core):
    wakes = []
    core.set_hook("on_wake", lambda: wakes.append(1))
    core.on_gc("start", {"generation": 2})
    assert (wakes, logged(core)) == ([], [])
    core.mark(Event.STEP), core.mark(Event.STEP), core.on_gc("stop", {"generation": 2})
    assert wakes == [1]
    assert list(EVENT.iter_unpack(core.drain_events()[0]))[2][1:] == (2, Event.GC_END, ALL_THREADS)


def test_a_full_log_asks_for_room_and_counts_what_it_cannot_keep(core):
    kept = []
    core.set_hook("on_full", lambda: kept.extend(logged(core)))
    for _ in range(100_000):
        core.mark(Event.STEP)
    assert len(kept + logged(core)) == 100_000 > len(kept) > 0
    core.set_hook("on_full", None)
    for _ in range(300_000):
        core.mark(Event.STEP)
    events, lost = core.drain_events()
    assert len(events) // EVENT.size + lost == 300_000 and lost > 0


def test_ctrl_c_in_a_hook_reaches_the_script(core):
    def interrupt(code, time_ns, detail):
        core.mark(Event.BACKWARD_END)  # is not reported to the hook again
        raise KeyboardInterrupt

    core.set_hook("on_edge", interrupt)
    core.watch_edges(bits(Event.BACKWARD_END))
    with pytest.raises(KeyboardInterrupt):
        core.Probe(int, Event.BACKWARD)()


def test_steps_are_counted_by_the_rules_and_ring_at_the_alarm(core, monkeypatch):
    from stepwatch.record.steps import counting

    monkeypatch.setattr(counting, "core", core)
    counting.install_rules()
    start, rings = counting.counts(), []
    core.set_hook("on_step", lambda: rings.append(len(core.drain_events()[0]) // EVENT.size))
    core.set_alarm(start.edges + 3)
    try:
        for _ in range(4):
            for call in (Event.FETCH, Event.BACKWARD, Event.OPTIMIZER):
                core.mark(call)
                core.mark(END_OF[call])
        core.mark(Event.STEP)
    finally:
        core.set_alarm(None)
        core.set_hook("on_step", None)
    assert rings == [0, 18, 7]  # before the first fetch and the fourth, and after the mark
    assert [a - b for a, b in zip(counting.counts(), start, strict=True)] == [3, 1, 4, 4, 0, 0, 0]


CALLS = [Event.ITERATE, Event.FETCH, Event.BACKWARD, Event.OPTIMIZER, Event.SCALER, Event.BATCH]
A_FETCH = [(Event.FETCH, 2), (Event.FETCH_END, 0)]
A_BACKWARD = [(Event.BACKWARD, 0), (Event.BACKWARD_END, 0)]
AN_UPDATE = [(Event.OPTIMIZER, 4), (Event.OPTIMIZER_END, 0)]
details = st.sampled_from([0, 1, 2, 4, 6, RAISED])
whole_calls = st.builds(
    lambda code, subject, result: [(code, subject), (END_OF[code], result)],
    st.sampled_from(CALLS),
    details,
    details,
)
single_events = st.lists(st.tuples(st.integers(0, CODE_COUNT - 1), details), max_size=1)
usual_calls = st.sampled_from([A_FETCH, A_FETCH * 3, A_BACKWARD, A_BACKWARD + AN_UPDATE])


@settings(max_examples=300)
@given(st.lists(usual_calls | whole_calls | single_events, min_size=10, max_size=40))
def test_both_cores_count_and_ring_alike_at_every_event(calls):
    def counted_by(module):
        module.set_rules(packed(LIVE_RULES))
        module.start()
        start, seen = module.get_counts(), []
        module.set_hook("on_step", lambda: seen.append(len(module.drain_events()[0])))
        module.set_alarm(start[0] + start[1] + 2)
        try:
            for code, detail in itertools.chain(*calls):
                module.mark(code, detail)
                seen.append([a - b for a, b in zip(module.get_counts(), start, strict=True)])
        finally:
            module.set_alarm(None)
            module.set_hook("on_step", None)
            module.stop()
        return seen

    assert counted_by(_core) == counted_by(twin)


@pytest.mark.parametrize("table", [b"x", packed([Rule((Event.STEP,))] * (MAX_RULES + 1))])
def test_rules_that_do_not_fit_are_refused(core, table):
    with pytest.raises(ValueError, match="packed rules"):
        core.set_rules(table)


def test_the_span_hook_hears_of_both_ends(core):
    heard, span = [], core.SpanBase("a")
    core.set_hook("on_span", lambda *arguments: heard.append(arguments))
    try:
        with span:
            pass
    finally:
        core.set_hook("on_span", None)
    assert heard == [(span, True), (span, False)]


def test_single_calls_are_kept_if_long_enough_and_up_to_a_limit(core, clock):
    def call(name, ms):
        with core.SpanBase(name):
            clock.tick(ms)

    start = clock.ns
    call("first", 0)
    assert core.drain_calls(10**6) == [(start, start, core.thread_number(), "first")]
    for ms in (0.5, *[1] * 20_000):
        call("later", ms)
    calls = core.drain_calls(0)
    assert (len(calls), calls[0][:2]) == (16384, (start + 500_000, start + 1_500_000))
    assert core.drain_calls(0) == []
