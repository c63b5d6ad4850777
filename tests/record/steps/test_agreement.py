"""The report, the windows and the device timer have the same steps, in real torch loops."""

import itertools
from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from loop_parts import Parts
from simulated_device import SimulatedDevice
from window_parts import events_in, plan

import stepwatch
from stepwatch.analysis.run.loop import find_loop
from stepwatch.instrument.patches import Patches
from stepwatch.instrument.torch import training_loop
from stepwatch.instrument.torch.weights import Weights
from stepwatch.record.device.pace import DevicePace
from stepwatch.record.device.timer import DeviceTimer
from stepwatch.record.native.core import core
from stepwatch.record.steps import counting
from stepwatch.record.steps.repeats import Rules
from stepwatch.store.rows import ROW_COLUMNS

BATCH = torch.ones(2, 4)


@pytest.fixture
def timer_steps(clock, monkeypatch):
    """The number of each step at which the device timer has decided whether to time it."""
    numbers, start_step = [], DevicePace.start_step
    SimulatedDevice(clock, monkeypatch)

    def spy(pace, time_ns, step):
        numbers.append(step)
        start_step(pace, time_ns, step)

    monkeypatch.setattr(DevicePace, "start_step", spy)
    return numbers


@pytest.fixture
def watch(clock, timer_steps):
    """Runs a loop with the hooks, the counter, the timer and the report's rules, but no folder."""

    def run(loop):
        core.start()
        timer, rules, origin = DeviceTimer(), Rules(clock.ns), counting.counts()
        timer.start()
        timer_steps[:], seen = [0], []

        def look():
            seen.append((clock.ns, counting.counts().steps_since(origin), timer_steps[-1]))

        try:
            loop(Parts(clock), look)
        finally:
            timer.stop()
            core.stop()
        rows = rules.feed(core.drain_events()[0]) + rules.preview(clock.ns)
        starts_ns = find_loop(np.frombuffer(rows, ROW_COLUMNS), ended_normally=True).step_start_ns
        times_ns, in_windows, on_device = map(list, zip(*seen, strict=True))
        in_report = (np.searchsorted(starts_ns, times_ns, side="right") - 1).tolist()
        totals = len(starts_ns), counting.counts().total_since(origin)
        return Watched(*totals, in_report, in_windows, on_device)

    training_loop.install(patches := Patches(), Weights(int))
    counting.install_rules()
    yield run
    patches.undo()


@dataclass
class Watched:
    """A loop's count of steps, and the number of the step at each moment that it asked for."""

    report_count: int
    windows_count: int
    in_report: list[int]
    in_windows: list[int]
    on_device: list[int]


def ahead(batches, depth):
    held = deque()
    for batch in batches:
        held.append(batch)
        if len(held) > depth:
            yield held.popleft()
    yield from held


def together(batches, size):
    remaining = iter(batches)
    while group := list(itertools.islice(remaining, size)):
        yield from group


def validate(parts, style="no_grad", batches=2):
    parts.model.train("eval" not in style)
    with torch.set_grad_enabled("no_grad" not in style):
        for x in itertools.islice(parts.loader(batches + ("break" in style)), batches):
            parts.model(x)
    parts.model.train()


@dataclass
class Shape:
    """A training loop."""

    source: str
    loaders: int
    depth: int  # of batches that are fetched ahead
    group: int  # batches that are fetched together
    batches: int
    epochs: int
    stops_early: bool
    optimizers: int
    passes: int  # backward passes before each update
    updates: int  # of each optimizer on a batch
    accumulation: int
    update_by: str
    validation: str | None
    validates_at: int | None  # else after the epoch
    marks: bool

    @property
    def is_fetched(self):
        return self.source in ("loader", "iterate")

    @property
    def reuses_batches(self):
        """Whether a batch gets work that could as well be the next batch's."""
        is_closure = self.update_by == "closure"
        accumulates_twice = self.optimizers > 1 and self.accumulation > 1
        return self.updates > 1 or (not is_closure and (self.passes > 1 or accumulates_twice))

    @property
    def has_a_step_a_batch(self):
        is_one_turn = self.updates == 1 and (self.accumulation == 1 or self.source == "fresh")
        return self.marks or self.is_fetched or is_one_turn

    def _is_after_the_last_fetch(self, step):
        return self.batches - step % self.batches <= self.depth

    def may_guess(self, step):
        """The limits that docs/windows.md states."""
        if not self.is_fetched and self.optimizers > 1 and self.updates > 1:
            # Only the optimizer after a backward pass shows whose that is.
            return True
        if self.group > 1 and step < self.group and not self.marks:
            return True  # the count catches up at the second group
        is_unfetched = self.depth > 1 and self._is_after_the_last_fetch(step)
        return not self.marks and self.reuses_batches and is_unfetched

    def steps_after_a_fetch(self, step):
        """The device timer times these together, by the first one's number."""
        return self.group + self.depth * (self.group > 1 or self._is_after_the_last_fetch(step))

    def epoch(self, parts):
        count = self.batches + 9 * self.stops_early
        read = {
            "loader": lambda: parts.loader(count),
            "iterate": lambda: stepwatch.iterate(parts.generator(count)),
            "generator": lambda: parts.generator(count),
            "list": lambda: list(parts.loader(count)),
            "cycle": lambda: itertools.islice(itertools.cycle(parts.loader(3)), count),
            "fresh": lambda: (next(iter(parts.loader(2))) for _ in range(count)),
        }[self.source]
        zipped = (x for x, *_ in zip(*(read() for _ in range(self.loaders)), strict=False))
        batches = together(ahead(zipped, self.depth), self.group)
        return itertools.islice(batches, self.batches) if self.stops_early else batches

    def run(self, parts, at_first_backward):
        optimizers = [parts.new_optimizer(parts.model) for _ in range(self.optimizers)]
        scaler = torch.amp.GradScaler("cpu", enabled=self.update_by == "scaler")
        for _ in range(self.epochs):
            for index, x in enumerate(self.epoch(parts), 1):
                seen = []

                def backward(x=x, index=index, seen=seen):
                    for _ in range(self.passes):
                        overflows = scaler.is_enabled() and index % 3 == 0
                        loss = parts.model(x) * (torch.inf if overflows else 1)
                        loss.register_hook(lambda _: seen.append(seen or at_first_backward()))
                        scaler.scale(loss).backward()

                for optimizer in (x for x in optimizers for _ in range(self.updates)):
                    if self.update_by == "closure":
                        optimizer.step(backward)
                        continue
                    backward()
                    if index % self.accumulation == 0 or index == self.batches:
                        scaler.step(optimizer)
                        scaler.update()
                        optimizer.zero_grad()
                if self.marks:
                    stepwatch.step()
                if self.validation and index == self.validates_at:
                    validate(parts, self.validation)
            if self.validation and not self.validates_at:
                validate(parts, self.validation)


def mostly(usual, *others):
    return st.sampled_from([usual] * len(others) + list(others))


@st.composite
def shapes(draw):
    source = draw(mostly("loader", "iterate", "generator", "list", "cycle", "fresh"))
    fetching = ["zipped", "ahead", "together", "ahead and together", "zipped and together"]
    how = draw(st.sampled_from(["", *fetching])) if source in ("loader", "iterate") else ""
    update_by = draw(mostly("step", "scaler", "closure"))
    shape = Shape(
        source=source,
        loaders=draw(st.integers(2, 3)) if "zipped" in how else 1,
        depth=draw(st.integers(1, 3)) if "ahead" in how else 0,
        group=draw(st.integers(2, 4)) if "together" in how else 1,
        batches=draw(st.integers(9, 13)),
        epochs=draw(st.integers(1, 2)),
        stops_early=draw(st.booleans()),
        optimizers=draw(mostly(1, 2, 3)),
        passes=draw(mostly(1, 2)),
        updates=draw(mostly(1, 3)),
        accumulation=1 if update_by == "closure" else draw(mostly(1, 2, 4)),
        update_by=update_by,
        validation=draw(mostly(None, "no_grad", "eval", "eval no_grad", "no_grad break")),
        validates_at=draw(mostly(None, 4)),
        marks=draw(mostly(False, True)) and draw(st.booleans()),
    )
    # Nothing shows where such work passes from one batch to the next, even with hindsight.
    assume(not (shape.reuses_batches and (shape.group > 1 or source == "fresh")))
    # The rest are the report's guesses that docs/steps-and-phases.md states.
    is_cut = (shape.validation and shape.validates_at) or (
        shape.stops_early and shape.optimizers > 1
    )
    assume(not (shape.group > 1 and is_cut))
    has_two_groups = shape.depth and shape.batches < shape.depth + 2 * shape.group
    assume(not (shape.optimizers > 1 and shape.group > 1 and has_two_groups))
    has_closures = shape.optimizers > 1 and update_by == "closure"
    assume(not (has_closures and not shape.is_fetched and shape.validation == "eval"))
    return shape


@settings(max_examples=200)
@given(shape=shapes())
def test_any_loop_has_the_same_steps_in_all_three(watch, shape):
    seen = watch(shape.run)
    assert seen.windows_count == seen.report_count
    assert seen.in_windows == sorted(seen.in_windows)
    if shape.has_a_step_a_batch:
        assert seen.in_report == list(range(shape.batches * shape.epochs))
    numbers = zip(seen.in_report, seen.in_windows, seen.on_device, strict=True)
    for step, in_window, on_device in numbers:
        if not shape.may_guess(step):
            assert in_window == step
            assert 0 <= step - on_device < shape.steps_after_a_fetch(step)


# Each takes the sine of a tensor whose length tells, in a trace, which batch it is working on.


def gan(parts):
    generator = parts.new_optimizer(parts.model)
    for index, x in enumerate(parts.generator(100)):
        parts.train_on(x)
        parts.model(x).backward()
        torch.ones(index + 1).sin()
        generator.step()


def zipped(parts):
    pairs = zip(parts.loader(120), parts.loader(120), strict=True)
    for index, (x, y) in enumerate(itertools.islice(pairs, 100)):
        torch.ones(index + 1).sin()
        parts.train_on(x + y)


def prefetching(parts):
    for index, x in enumerate(itertools.islice(together(parts.loader(100), 4), 100)):
        torch.ones(index + 1).sin()
        parts.train_on(x)


@pytest.mark.parametrize(("loop", "timed_together"), [(gan, 1), (zipped, 1), (prefetching, 4)])
@pytest.mark.process
def test_a_hundred_batches_are_a_hundred_steps(clock, recorded, timer_steps, loop, timed_together):
    windows, options = [], {"schedule": plan(wait=5, active=5), "record_shapes": True}
    with recorded(on_trace_ready=windows.append, sample_rate=0, **options) as profiler:
        loop(Parts(clock))
    assert profiler.report().steps.count == profiler.step_num == 100
    assert [x for x in timer_steps if 4 <= x < 100] == list(range(4, 100, timed_together))

    (window,) = windows
    events = events_in(window.path)
    batches_by_step = {
        step["name"]: [
            x["args"]["Input Dims"][0][0] - 1
            for x in events
            if x["name"] == "aten::sin" and step["ts"] < x["ts"] < step["ts"] + step["dur"]
        ]
        for step in events
        if step["name"].startswith("ProfilerStep#")
    }
    assert batches_by_step == {f"ProfilerStep#{step}": [step] for step in range(6, 11)}


def with_skipped_batches(parts, look):
    for index, x in enumerate(parts.loader(12)):
        if index % 3 != 1:
            look()
            parts.train_on(x)


def with_a_kept_peek(parts, look):
    kept = iter(parts.loader(3))
    next(kept)
    parts.tick(1000)
    for x in ahead(parts.loader(8), 2):
        look()
        parts.model(x).backward()


def with_a_fetch_before_the_optimizer(parts, look):
    batches = iter(parts.loader(8))
    x = next(batches)
    while x is not None:
        look()
        parts.model(x).backward()
        x = next(batches, None)
        parts.optimizer.step()
        validate(parts)


def with_a_second_stage(parts, look):
    look()
    for optimizer in (parts.optimizer, parts.new_optimizer(parts.model)):
        for _ in range(4):
            parts.model(BATCH).backward()
            optimizer.step()


def with_a_loader_in_the_closure(parts, look):
    def closure():
        look()
        for x in parts.loader(3):
            parts.model(x).backward()

    for _ in range(8):
        parts.optimizer.step(closure)


def with_no_gradients(parts, look):
    for x in parts.loader(8):
        look()
        parts.model(x)
        parts.optimizer.step()


def with_zipped_loaders_fetched_ahead(parts, look):
    for x, y in ahead(zip(parts.loader(8), parts.loader(8), strict=True), 2):
        look()
        parts.train_on(x + y)


def with_a_break_among_batches_fetched_together(parts, look):
    look()
    for x in itertools.islice(together(parts.loader(20), 5), 8):
        parts.train_on(x)


def in_two_parts(parts, x):
    parts.model(x).backward()
    parts.train_on(x)


def with_a_resume_that_skips_batches(parts, look):
    for x in itertools.islice(parts.loader(20), 12, None):
        look()
        in_two_parts(parts, x)


def with_a_skipped_batch_and_two_passes(parts, look):
    for index, x in enumerate(parts.loader(10)):
        if index not in (3, 6):
            look()
            in_two_parts(parts, x)


def with_a_prefetcher_and_uneven_work(parts, look):
    generator = parts.new_optimizer(parts.model)
    for index, x in enumerate(ahead(parts.loader(8), 1)):
        look()
        for _ in range(1 + (index % 6 == 0)):
            parts.train_on(x)
        parts.model(x).backward()
        generator.step()


def with_an_optimizer_for_each_later_batch(parts, look):
    for index, x in enumerate(parts.loader(8)):
        look()
        optimizer = parts.new_optimizer(parts.model) if index else parts.optimizer
        for _ in range(3):
            parts.model(x).backward()
            optimizer.step()


def with_loaders_in_turn(parts, look):
    for x in (next(each) for each in [iter(parts.loader(4)), iter(parts.loader(4))] * 4):
        look()
        parts.train_on(x)


ODD_LOOPS = [value for name, value in list(globals().items()) if name.startswith("with_")]


@pytest.mark.parametrize("loop", ODD_LOOPS, ids=lambda loop: loop.__name__)
def test_odd_loops(watch, loop):
    seen = watch(loop)
    assert seen.windows_count == seen.report_count == 8
    assert seen.in_windows == list(range(len(seen.in_windows)))


@pytest.mark.process
def test_a_window_that_was_due_in_the_first_group_of_batches_is_taken_after_it(clock, recorded):
    parts, windows = Parts(clock), []
    with recorded(schedule=plan(wait=2, active=2), on_trace_ready=windows.append, sample_rate=0):
        for x in together(parts.loader(24), 8):
            parts.train_on(x)
    assert [list(each.steps) for each in windows] == [[9, 10]]


def test_a_block_inside_a_run_counts_from_its_own_first_batch(clock, recorded):
    parts = Parts(clock)
    with recorded():
        batches = iter(parts.loader(9))
        parts.train_on(next(batches))
        with recorded() as inner:
            for x in itertools.islice(batches, 5):
                parts.train_on(x)
    assert inner.step_num == inner.report().steps.count == 5


def test_a_step_that_lasts_the_whole_run_is_not_timed_throughout(clock, recorded, monkeypatch):
    device, parts = SimulatedDevice(clock, monkeypatch, call_cost_ms=0.01), Parts(clock)
    with recorded(sample_rate=0) as profiler:
        batches = iter(parts.loader(2))
        x = next(batches)
        for _ in range(600):
            parts.train_on(x)
    assert profiler.step_num == profiler.report().steps.count == 1
    assert device.calls["record"] < 600 * 4 / 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("optimizers", "accumulation"), [(0, 1), (0, 4), (2, 1)])
def test_under_lightning_each_batch_is_a_step(recorded, timer_steps, optimizers, accumulation):
    import lightning_parts

    class Net(lightning_parts.Net):
        def training_step(self, x, batch_idx):
            numbers.append((profiler.step_num, timer_steps[-1]))
            loss = super().training_step(x, batch_idx)
            next(iter(lightning_parts.loader(1)))  # as from a replay buffer
            return loss

    numbers, timer_steps[:] = [], [0]
    trainer = lightning_parts.trainer_with(max_epochs=2, accumulate_grad_batches=accumulation)
    with recorded(sample_rate=0) as profiler:
        lightning_parts.run_stage(trainer, "fit", Net(manual=optimizers))
    assert profiler.report().steps.count == profiler.step_num == 12
    assert numbers == [(step, step) for step in range(12)]
