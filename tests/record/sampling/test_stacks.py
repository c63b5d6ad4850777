"""Reading stacks, numbering them, and what code says about itself."""

import sys
import threading
import weakref

import numpy as np
import pytest

import stepwatch
from stepwatch.analysis.stacks import StackTree
from stepwatch.instrument import session
from stepwatch.record.native import _stacks, stacks_twin
from stepwatch.record.sampling import stack_table
from stepwatch.record.sampling.sample_rate import SampleRate
from stepwatch.record.sampling.samples import Sample
from stepwatch.record.sampling.stack_table import StackTable
from stepwatch.store.rows import BACKWARD, DATA, FORWARD, VALIDATION
from stepwatch.store.samples import NO_THREAD, State

both = pytest.mark.parametrize("stacks", [_stacks, stacks_twin])


def own_stack(stacks, table):
    codes = {}
    packed = stacks.read_stacks(codes, set())[threading.get_ident()]
    with table.reading(codes):
        node = table.number(packed)
    return StackTree([table.since((0, 0, 0))[0]]).stack(node)


@both
def test_a_stack_has_each_function_and_its_line(stacks):
    def inner():
        return own_stack(stacks, StackTable()), sys._getframe().f_lineno

    stack, line = inner()
    *_, outer, called, last = stack.frames
    assert (called.function.name, called.line, called.function.file) == ("inner", line, __file__)
    assert (outer.is_own, last.function.name) == (True, "own_stack")
    assert "_pytest" in {frame.function.package for frame in stack.frames}


@both
def test_reading_keeps_neither_locals_nor_code_alive(stacks, no_collections):
    names, table = {"read": lambda: own_stack(stacks, table)}, StackTable()
    exec("def generated(tensor): return read()", names)
    tensor = np.ones(1)
    kept = [weakref.ref(tensor), weakref.ref(names["generated"].__code__)]
    names.pop("generated")(tensor)
    del tensor
    assert [each() for each in kept] == [None, None]


@both
def test_new_code_at_an_old_address_gets_its_own_name(stacks):
    table = StackTable()
    for index in range(30):
        names = {"read": lambda: own_stack(stacks, table)}
        exec(f"def f{index}(): return read()", names)
        assert names.pop(f"f{index}")().frames[-3].function.name == f"f{index}"


def test_a_full_table_keeps_the_frames_that_it_knows(monkeypatch):
    table = StackTable()

    def nest(depth):
        return nest(depth - 1) if depth else own_stack(_stacks, table)

    found = []
    for depth in (3, 9):
        found.append(len(nest(depth).frames))
        monkeypatch.setattr(stack_table, "_MAX_NODES", 1)
    assert table.is_full and found[0] - 2 <= found[1] < found[0]


def simulate_sampling(
    cost_ns,
    seconds,
    fixed_hz=None,
    one_off_ns=0,
    forks_per_s=0,
    is_worker=False,
    seen=None,
    trains=False,
):
    now_s, taken, cpu_ns, rates = 0.0, 0, 0, []
    rate = SampleRate(is_worker, lambda: now_s)
    rate.fix(fixed_hz)
    while now_s < seconds:
        now_s += 1
        rates.append(1e9 / rate.period_ns)
        samples = 1 if one_off_ns and now_s == 1 else round(rates[-1])
        taken, cpu_ns = taken + samples, cpu_ns + samples * cost_ns
        for _ in range(forks_per_s):
            rate.count_fork()
        if seen:
            seen_samples, only_trains = seen(now_s)
            rate.judge_need(seen_samples, only_trains=only_trains, is_training=trains)
        rate.adjust(taken, cpu_ns, one_off_ns * (now_s == 1))
    return rates, cpu_ns / 1e9 / seconds


def test_the_rate_falls_with_age():
    rates, _ = simulate_sampling(10_000, 20_000)
    assert [rates[at] for at in (0, 19, 200, -1)] == pytest.approx([125, 125, 10, 2], rel=0.01)
    assert simulate_sampling(10_000, 20, is_worker=True)[0][-1] == pytest.approx(32, abs=1)


def second_of(shares, at_one_place=None, thread=0, state=State.RUNNING):
    """Each phase's samples are all in different places, but for that part of it."""
    return [
        Sample(0, share * 1e9 / 30, stack, thread, 0, 0, state, phase)
        for phase, share in shares.items()
        for stack in (x * (x >= 30 * (at_one_place or {}).get(phase, 0)) for x in range(30))
    ]


USUAL = {BACKWARD: 0.4, FORWARD: 0.5, DATA: 0.1}
ALL_FORWARD = {BACKWARD: 1e-4, FORWARD: 1, DATA: 1e-4}
WAITING = second_of({DATA: 1}, {DATA: 1}) * 4


@pytest.mark.parametrize(
    ("samples", "hz"),
    [
        (second_of(ALL_FORWARD), 125),
        (second_of(ALL_FORWARD, {FORWARD: 0.5}), 125),
        (second_of(ALL_FORWARD, {FORWARD: 0.8}), 80),
        (second_of(USUAL), 62.5),
        (second_of(USUAL, {FORWARD: 1}), 50),
        (second_of(USUAL, {FORWARD: 1, BACKWARD: 1}), 125 / 3),
        (second_of(USUAL) + second_of({None: 1}, None, NO_THREAD, State.BLOCKED), 62.5),
        (second_of(USUAL) + second_of({None: 1}, None, NO_THREAD), 125),
        (second_of(USUAL) + second_of({DATA: 1}, {DATA: 1}, thread=1), 125),
        (second_of(USUAL) + second_of({VALIDATION: 1}, {VALIDATION: 1}), 125),
        (second_of(USUAL) + second_of({None: 1}), 62.5),  # a step that has not ended
        (WAITING, 125),
        (WAITING + second_of(USUAL)[:10], 125),
    ],
)
def test_a_young_run_is_sampled_as_its_hardest_phase_needs(samples, hz):
    rates, _ = simulate_sampling(10_000, 201, seen=lambda _: (samples, True))
    assert [rates[at] for at in (0, 1, 200)] == pytest.approx([125, hz, 10], rel=0.01)


@pytest.mark.parametrize(
    ("interlude", "only_trains"),
    [(second_of(ALL_FORWARD) * 2, True), (WAITING, True), (second_of(USUAL), False)],
)
def test_the_rate_stays_up_once_the_loop_has_done_something_else(interlude, only_trains):
    def seen(now_s):
        return (interlude, only_trains) if now_s == 5 else (second_of(USUAL), True)

    rates, _ = simulate_sampling(10_000, 20, seen=seen)
    assert [rates[1], rates[19]] == pytest.approx([62.5, 125], rel=0.01)


def test_a_long_set_up_does_not_set_the_loops_rate():
    rates, _ = simulate_sampling(
        10_000, 20, seen=lambda now_s: (WAITING if now_s < 5 else second_of(USUAL), True)
    )
    assert [rates[4], rates[5]] == pytest.approx([125, 62.5], rel=0.01)


@pytest.mark.parametrize(("at_one_place", "hz"), [(1, 125 / 3), (0, 125)])
def test_a_loop_whose_passes_no_sample_hits_is_judged_too(at_one_place, hz):
    samples = second_of({DATA: 1}, {DATA: at_one_place})
    rates, _ = simulate_sampling(10_000, 20, seen=lambda _: (samples, True), trains=True)
    assert [rates[0], rates[19]] == pytest.approx([125, hz], rel=0.01)


def test_samples_as_dear_as_on_a_slow_virtual_machine_keep_the_first_rate():
    assert set(simulate_sampling(110_000, 20)[0]) == {125}


@pytest.mark.parametrize("cost_ns", [200_000, 500_000, 2_000_000])
def test_dear_samples_lower_the_rate_to_the_budget(cost_ns):
    assert 0.002 < simulate_sampling(cost_ns, 600)[1] < 0.0065


@pytest.mark.parametrize(("one_off_ms", "least_hz"), [(10, 99), (300, 35)])
def test_a_slow_start_or_a_collection_is_not_taken_for_the_cost_of_a_sample(one_off_ms, least_hz):
    assert min(simulate_sampling(100_000, 3, one_off_ns=one_off_ms * 10**6)[0]) > least_hz


def test_forks_use_up_the_credit_of_a_young_run_but_not_its_budget():
    usual, few, many = (simulate_sampling(400_000, 3, forks_per_s=x)[0] for x in (0, 2, 50))
    assert few[1] == usual[1] == 125
    assert many[2] == pytest.approx(0.005 / 400e-6)


def test_a_rate_that_was_asked_for_stays():
    assert set(simulate_sampling(2_000_000, 200, fixed_hz=250)[0]) == {250}


def test_a_real_evaluation_is_not_taken_for_training_alone(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    told = []
    monkeypatch.setattr(
        SampleRate, "judge_need", lambda *_, only_trains, **__: told.append(only_trains)
    )
    model, loader = torch.nn.Linear(2, 1), torch.utils.data.DataLoader([torch.ones(2)] * 4)

    def only_trains():
        for _ in range(2):  # the rate is judged by the events collected before
            session.write_now()
        return told[-1]

    with stepwatch.profile(tmp_path, quiet=True):
        for x in loader:
            model(x).sum().backward()
        assert only_trains()
        model.eval()
        with torch.no_grad():
            model(next(iter(loader)))
            assert not only_trains()


def test_the_rate_is_told_of_real_backward_passes(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    told = []
    monkeypatch.setattr(
        SampleRate, "judge_need", lambda *_, is_training, **__: told.append(is_training)
    )
    with stepwatch.profile(tmp_path, quiet=True):
        for _ in range(4):
            torch.ones(1, requires_grad=True).backward()
            session.write_now()
        for _ in range(2):
            session.write_now()
        assert any(told) and not told[-1]
