"""Where windows put the edges of steps, and what they leave of the run's figures."""

import os
import time

import pytest
import torch
from harness import notes_of
from window_parts import Trainer, calls, events_in, is_kineto_off, plan

import stepwatch
from stepwatch.capture.slowdown import SlowdownWatch


def with_a_loader(trainer):
    for _ in range(4):
        trainer.fit(3)


def with_slices(trainer):
    for _ in range(12):
        trainer.step()


def with_a_source(trainer):
    for x in stepwatch.iterate([torch.ones(2, 4)] * 12):
        trainer.step(x)


def with_validation(trainer):
    for _ in range(4):
        trainer.fit(3)
        with torch.no_grad():
            for x in trainer.batches(5):
                x.tanh()


def with_slices_and_validation(trainer):
    for _ in range(4):
        for _ in range(3):
            trainer.step()
        with torch.no_grad():
            for x in trainer.batches(5):
                x.tanh()


def with_zipped_loaders(trainer):
    for x, y in zip(trainer.batches(12), trainer.batches(12), strict=True):
        trainer.step(x + y)


def with_closures(trainer):
    optimizer = torch.optim.LBFGS(trainer.model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = trainer.model(torch.randn(2, 4)).square().sum()
        loss.backward()
        return loss

    for _ in trainer.batches(12):
        optimizer.step(closure)


def with_a_scaler(trainer):
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(12):
        scaler.scale(trainer.model(torch.ones(2, 4)).sum()).backward()
        scaler.step(trainer.optimizer)
        scaler.update()


def with_marks(trainer):
    for x in trainer.batches(12):
        trainer.step(x)
        stepwatch.step()


LOOPS = [value for name, value in list(globals().items()) if name.startswith("with_")]


@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.__name__)
@pytest.mark.process
def test_steps_are_counted_as_the_report_does_and_hold_whole_updates(recorded, loop):
    trainer, windows = Trainer(), []
    with recorded(schedule=plan(wait=3, active=4), on_trace_ready=windows.append) as profiler:
        loop(trainer)
    report = profiler.report()
    assert profiler.step_num == report.steps.count == 12
    (window,) = windows
    events = events_in(window.path)
    steps = [x for x in events if x["name"].startswith("ProfilerStep#")]
    updates = [x for x in events if x["name"].startswith("Optimizer.step#")]
    assert window.steps == [4, 5, 6, 7] and len(steps) == len(updates) == 4
    for step, update in zip(steps, updates, strict=True):
        assert step["ts"] < update["ts"] and update["ts"] + update["dur"] < step["ts"] + step["dur"]
    assert {"forward", "backward", "optimizer"} <= {
        name
        for name, x in stepwatch.load_trace(window.path).report().traces[0].phases.items()
        if x.total_s
    }


@pytest.mark.process
def test_a_source_has_its_phase_in_the_trace(recorded):
    with recorded(schedule=plan()) as profiler:
        with_a_source(Trainer())
    (trace,) = stepwatch.report_traces(profiler.out / "windows").traces
    assert trace.phases["data"].total_s > 0


@pytest.mark.parametrize(
    ("accumulation", "steps"), [(1, [4, 5, 6]), (2, [4, 5, 6, 7]), (8, [*range(8, 16)])]
)
@pytest.mark.process
def test_a_window_that_we_choose_covers_whole_accumulation_cycles(recorded, accumulation, steps):
    trainer, windows = Trainer(), []
    with recorded(on_trace_ready=windows.append) as profiler:
        for index, x in enumerate(trainer.batches(32)):
            if index == 2:
                profiler.capture(steps=3)
            (trainer.backward if (index + 1) % accumulation else trainer.step)(x)
    assert [each.steps for each in windows] == [steps]
    assert calls(profiler.key_averages())["Optimizer.step#SGD.step"] == len(steps) // accumulation


@pytest.mark.process
def test_the_schedule_comes_before_a_request(recorded):
    trainer, windows = Trainer(), []
    with recorded(schedule=plan(wait=4), on_trace_ready=windows.append) as profiler:
        profiler.capture(steps=50)
        trainer.fit(10)
    assert [each.steps for each in windows] == [[2, 3], [5, 6]]


@pytest.mark.process
def test_steps_in_windows_and_the_stall_are_in_no_statistic_or_finding(
    recorded, clock, monkeypatch
):
    stop = torch.profiler.profile.stop_trace
    monkeypatch.setattr(torch.profiler.profile, "stop_trace", lambda x: (clock.tick(3000), stop(x)))
    trainer = Trainer()
    with recorded(schedule=plan(wait=5, active=4, repeat=0), sample_rate=0) as profiler:
        for x in trainer.batches(105):
            clock.tick(500 if torch.autograd._profiler_enabled() else 20)
            trainer.step(x)
    report = profiler.report()
    assert (report.steps.count, report.steps.window_count) == (105, 50)
    assert report.steps.median_s == report.steps.p95_s == pytest.approx(0.02)
    assert report.findings == [] and report.windows.stall_s == pytest.approx(30)
    assert (report.phases["data"].total_s, report.phases["other"].total_s) == pytest.approx((0, 30))


@pytest.mark.process
def test_operators_alone_records_the_whole_block(recorded):
    with recorded(operators=True) as profiler:
        torch.ones(8, 8) @ torch.ones(8, 8)
    (product,) = (each for each in profiler.key_averages() if each.key == "aten::mm")
    assert (product.count, product.flops) == (1, 1024)
    with recorded(operators=True) as profiler:
        Trainer().fit(5)
    assert [(x.first_step, x.steps) for x in profiler.report().windows.kept] == [(0, 5)]


@pytest.mark.process
def test_steps_that_are_all_in_a_window_are_not_called_healthy(recorded):
    # With a loader or an optimizer, one slow moment would be a finding of the window's own.
    with recorded(operators=True) as profiler:
        for _ in range(30):
            torch.ones(8, 8).tanh()
            stepwatch.step()
    assert "Too few steps ran outside" in profiler.report().verdict


@pytest.mark.process
def test_a_window_is_capped_in_steps(recorded):
    with recorded(operators=True, max_window_steps=20) as profiler:
        for _ in range(15):
            Trainer().fit(4)
        assert is_kineto_off()
    report = profiler.report()
    assert [x.steps for x in report.windows.kept] == [20] and "max_window_steps" in notes_of(report)


@pytest.mark.process
def test_a_capped_schedule_goes_on_with_its_next_cycle(recorded, clock):
    trainer, windows = Trainer(), []
    options = {"schedule": plan(active=5, repeat=2), "max_window_s": 1.5}
    with recorded(on_trace_ready=windows.append, **options) as profiler:
        for x in trainer.batches(14):
            trainer.step(x)
            clock.tick(1000)
            profiler.step()
    assert [each.steps[0] for each in windows] == [1, 7]
    assert all(len(each.steps) <= 2 for each in windows) and "max_window_s" in notes_of(
        profiler.report()
    )


@pytest.mark.parametrize("cap", ["max_window_s=0.5", "max_window_mb=5"])
def test_a_block_with_no_steps_is_capped_too(workspace, cap):
    script = f"""
    import stepwatch, time, torch
    x, deadline = torch.ones(2), time.monotonic() + 50
    with stepwatch.profile("out", operators=True, {cap}):
        while torch.autograd._profiler_enabled():
            assert time.monotonic() < deadline
            x + x
            sum(range(1000))
    """
    done = workspace.python(workspace.write(script))
    assert done.returncode == 0, done.stderr
    report = workspace.report()
    assert report.windows.captured == 1 and cap.partition("=")[0] in notes_of(report)


@pytest.mark.process
def test_of_an_endless_schedule_the_newest_are_kept_and_all_are_averaged(recorded):
    with recorded(schedule=plan(repeat=0), keep_windows=2) as profiler:
        Trainer().fit(18)
    windows = profiler.report().windows
    assert (windows.captured, [x.first_step for x in windows.kept]) == (6, [13, 16])
    assert len(list((profiler.out / "windows").iterdir())) == 4
    assert calls(profiler.key_averages())["ProfilerStep*"] == 12


def slowdowns_in(durations_ms):
    watch, now_ns, found = SlowdownWatch(), 0, []
    for step, ms in enumerate(durations_ms):
        now_ns += ms * 10**6
        if watch.has_slowed(ms * 10**6, now_ns):
            found.append(step)
    return found


def test_only_a_lasting_rise_is_a_slowdown_and_they_are_spaced():
    assert slowdowns_in(([20] * 9 + [5000]) * 50) == []
    assert slowdowns_in([20] * 100 + [60] * 10 + [20] * 100) == []
    (first,) = slowdowns_in([20] * 100 + [60] * 5000)
    assert 116 <= first <= 132
    assert len(slowdowns_in(([20] * 100 + [60] * 100) * 100)) == 4  # in 13 minutes


@pytest.mark.process
def test_a_slowdown_takes_a_window_which_is_set_against_a_normal_one(recorded):
    class Drag(torch.nn.Module):
        seconds = 0.015

        def forward(self, x):
            time.sleep(self.seconds)
            return x

    trainer = Trainer(torch.nn.Sequential(torch.nn.Linear(4, 4), Drag()))
    with recorded(capture_on_slowdown=True) as profiler:
        trainer.fit(50)
        trainer.model[1].seconds = 0.06
        trainer.fit(45)
    report = profiler.report()
    slowdown = report.windows.slowdown
    assert [each.trigger for each in report.windows.kept] == ["operators", "slowdown"]
    assert slowdown.normal_step == 5 and slowdown.slow_step > 50
    assert slowdown.modules[0].name.endswith(".1") and "Modules that grew" in str(report)


@pytest.mark.parametrize("has_loader", [True, False])
@pytest.mark.process
def test_steps_that_use_autograd_grad_are_counted(recorded, has_loader):
    trainer = Trainer()
    with recorded(schedule=plan()) as profiler:
        for x in trainer.batches(6) if has_loader else torch.ones(6, 2, 4):
            parameters = list(trainer.model.parameters())
            for each, gradient in zip(
                parameters, torch.autograd.grad(trainer.model(x).sum(), parameters), strict=True
            ):
                each.grad = gradient
            trainer.optimizer.step()
    assert [(x.first_step, x.steps) for x in profiler.report().windows.kept] == [(1, 2)]


@pytest.mark.process
def test_a_window_that_begins_after_the_last_step_is_missed(recorded):
    with recorded(schedule=plan(wait=3)) as profiler:
        Trainer().fit(4)
    report = profiler.report()
    assert (report.windows.requested, report.windows.captured) == (1, 0)
    assert "no operator ran in it" in notes_of(report)


@pytest.mark.parametrize("is_block", [False, True])
@pytest.mark.process
def test_a_late_first_step_call(recorded, is_block):
    trainer = Trainer()
    with recorded(**{"operators": True} if is_block else {"schedule": plan()}) as profiler:
        for index, x in enumerate(trainer.batches(16), 1):
            trainer.step(x)
            if index % 8 == 0:
                profiler.step()
    assert ("began again" in notes_of(profiler.report())) != is_block
    if is_block:
        assert calls(profiler.key_averages())["Optimizer.step#SGD.step"] == 16


def test_the_first_window_keeps_near_its_size_in_a_used_heap(workspace):
    script = """
    import stepwatch, torch
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(40)))
    optimizer = torch.optim.Adam(model.parameters())
    freed = [bytearray(50_000) for _ in range(4000)]
    del freed[:-1]
    with stepwatch.profile("out", operators=True, max_window_mb=40):
        for x in torch.utils.data.DataLoader(torch.ones(100, 64)):
            model(x).sum().backward()
            optimizer.step()
    """
    assert workspace.python(workspace.write(script)).returncode == 0
    (window,) = workspace.report().windows.kept
    assert 15e6 < os.path.getsize(window.path) < 80e6
