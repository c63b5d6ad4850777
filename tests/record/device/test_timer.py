"""Device timing, against a simulated device. tests/emulated has those with a CUDA build."""

import functools
import io
from types import SimpleNamespace

import pynvml
import pytest
import torch
from harness import notes_of
from loop_parts import Parts
from simulated_device import SimulatedDevice

import stepwatch
from stepwatch.record.accelerator import initialised_check

KERNEL_MS = {"forward": 30, "backward": 50, "optimizer": 20}


@pytest.fixture
def device(clock, monkeypatch):
    simulated = SimulatedDevice(clock, monkeypatch)
    yield simulated
    assert simulated.offences == []


@pytest.fixture
def recorded(recorded):
    """Stack samples go by the real clock, and so would fall anywhere."""
    return functools.partial(recorded, sample_rate=0)


def on(device, scale=1.0, gap_ms=0.0):
    return Parts(device.clock, lambda x, _: device.launch(x, KERNEL_MS[x] * scale, gap_ms=gap_ms))


def device_ms(report, steps, names=tuple(KERNEL_MS)):
    return {name: report.phases[name].device_s * 1e3 / steps for name in names}


def test_work_is_booked_to_its_phase_and_not_to_the_call_that_waits(device, recorded):
    parts = on(device, gap_ms=1)
    with recorded() as profiler:
        for x in parts.loader(40):
            parts.train_on(x)
            device.wait()  # loss.item()
    report = profiler.report()
    assert report.phases["other"].share > 0.9
    assert report.phases["other"].device_s == pytest.approx(0, abs=1e-3)
    assert device_ms(report, 40) == pytest.approx(KERNEL_MS, rel=0.03)
    assert report.phases["data"].device_idle_s == pytest.approx(40 * 0.007, rel=0.03)
    idle_s = sum(phase.device_idle_s for phase in report.phases.values())
    assert idle_s < report.loop_s - device.true_busy_s(), "gaps between kernels are not seen"
    assert report.phases["other"].device_wait_s == pytest.approx(
        report.phases["other"].total_s, rel=1e-3
    )
    assert device.calls["synchronize"] == 0
    assert device.calls["create"] < 40, "events are reused"


@pytest.mark.parametrize(("data_ms", "exposed_ms"), [(7, 0), (90, 0), (130, 30)])
def test_only_exposed_data_time_is_idle(device, recorded, data_ms, exposed_ms):
    parts = on(device)
    with recorded() as profiler:
        for x in parts.loader(50, data_ms=data_ms):
            parts.train_on(x)
        device.wait()
    data = profiler.report().phases["data"]
    assert data.total_s == pytest.approx(50 * data_ms / 1e3)
    # The first fetch always finds the device idle.
    assert data.device_idle_s * 1e3 == pytest.approx(data_ms + 49 * exposed_ms, abs=10)
    assert data.device_idle_s <= profiler.report().loop_s - device.true_busy_s() + 1e-6


def test_a_fetch_that_queues_work_is_not_called_idle(device, recorded):
    parts = on(device)

    def augmented():
        for x in parts.generator(20):
            device.launch("data", 15)
            yield x

    with recorded() as profiler:
        for x in stepwatch.iterate(augmented()):
            parts.train_on(x)
            device.wait()
    data = profiler.report().phases["data"]
    assert (data.device_s, data.device_idle_s) == (pytest.approx(20 * 0.022, rel=0.06), 0)


def test_steps_with_no_fetch(device, recorded):
    parts = on(device)
    with recorded() as profiler:
        for _ in range(100):
            parts.train_on(torch.ones(2, 4))
            device.wait()
    assert device_ms(profiler.report(), 100) == pytest.approx(KERNEL_MS, rel=0.02)


def test_validation_and_checkpoints(device, recorded):
    parts = on(device)

    class CopiedBack:
        def __reduce__(self):
            device.launch("checkpoint", 200)
            device.wait()
            return int, ()

    with recorded() as profiler:
        for _ in range(2):
            for x in parts.loader(20):
                parts.train_on(x)
            with torch.no_grad():
                for x in parts.loader(10):
                    parts.model(x)
            torch.save(CopiedBack(), io.BytesIO())
    report = profiler.report()
    assert device_ms(report, 40) == pytest.approx(KERNEL_MS, rel=0.03)
    assert report.phases["validation"].device_s == pytest.approx(20 * 0.03, rel=0.03)
    assert report.phases["checkpoint"].device_s == pytest.approx(0.4, rel=0.01)


@pytest.mark.parametrize("at_top_of_step", [False, True])
def test_what_follows_a_validation_is_not_booked_to_it(device, recorded, at_top_of_step):
    parts = on(device)

    def source(batches, opening_ms):
        class Source(list):
            def __iter__(self):
                device.clock.tick(opening_ms)
                yield from parts.generator(batches)
                device.clock.tick(0.05)

        return stepwatch.iterate(Source())

    def validate():
        with torch.no_grad():
            for x in source(5, 0):
                parts.model(x)
                device.wait()

    with recorded() as profiler:
        for _ in range(4):
            for index, x in enumerate(source(10, 2000)):
                if at_top_of_step and index == 5:
                    validate()
                parts.train_on(x)
                device.wait()
            if not at_top_of_step:
                validate()
    report = profiler.report()
    assert device_ms(report, 40) == pytest.approx(KERNEL_MS, rel=0.03)
    assert report.phases["validation"].device_s == pytest.approx(20 * 0.037, rel=0.03)
    assert report.phases["validation"].device_idle_s == pytest.approx(20 * 0.007, rel=0.03)
    assert sum(x.device_s for x in report.phases.values()) == pytest.approx(report.loop_s, rel=0.01)


@pytest.mark.parametrize("steps", [300, 301, 302])
def test_rare_long_stretches_are_not_left_to_chance(device, recorded, steps):
    device.call_cost_ms = 0.004
    parts = on(device, scale=0.1)
    with recorded() as profiler:
        for _ in range(2):
            for x in parts.loader(steps, data_ms=1):
                parts.train_on(x)
                device.wait()
            device.clock.tick(3000)
            parts.model.eval()
            device.launch("validation", 6000)
            device.wait()
            parts.model.train()
    phases = profiler.report().phases
    assert (phases["validation"].device_s, phases["other"].device_s) == pytest.approx(
        (12, 6), rel=0.02
    )


def test_a_device_that_is_initialised_late_is_found(device, recorded):
    device.initialised = False
    with recorded() as profiler:
        for _ in Parts(device.clock).loader(600):
            torch.ones(1, requires_grad=True).backward()
        device.initialised = True
        parts = on(device)
        for x in parts.loader(20):
            parts.train_on(x)
            device.wait()
    assert device_ms(profiler.report(), 20) == pytest.approx(KERNEL_MS, rel=0.03)


def test_short_steps_are_sampled_within_the_budget_without_missing_updates(device, recorded):
    device.call_cost_ms = 0.004
    parts, steps = on(device, scale=0.1), 3000
    with recorded() as profiler:
        for index, x in enumerate(parts.loader(steps, data_ms=1), 1):
            parts.model(x).backward()
            if index % 2 == 0:
                parts.optimizer.step()
            device.wait()
    report = profiler.report()
    assert report.loop_s * 1e3 / steps < 1.005 * (1 + 3 + 5 + 2 / 2 + 0.01)
    expected = {"forward": 3, "backward": 5, "optimizer": 1}
    assert device_ms(report, steps) == pytest.approx(expected, rel=0.1)
    assert "scaled up from the" in notes_of(report)


def test_the_loop_lasts_until_the_device_has_finished_it(device, recorded):
    parts = on(device)
    with recorded() as profiler:
        for x in parts.loader(30):
            parts.train_on(x)
        device.wait()
    report = profiler.report()
    assert report.loop_s == pytest.approx(0.007 + 30 * 0.1, rel=0.001)
    assert report.phases["other"].device_wait_s == pytest.approx(30 * 0.093, rel=0.01)
    assert device_ms(report, 30) == pytest.approx(KERNEL_MS, rel=0.01)


def test_a_host_far_ahead_of_the_device_is_never_made_to_wait(device, recorded):
    parts = on(device)
    with recorded() as profiler:
        for x in parts.loader(300):
            parts.train_on(x)
    assert device.free_at - device.clock.ns > 20e9
    assert device.calls["create"] < 1000
    report = profiler.report()
    assert report.steps.median_s == pytest.approx(0.1, rel=0.01), "the device's pace counts"
    shares = {name: report.phases[name].device_s / report.loop_s * 100 for name in KERNEL_MS}
    assert shares == pytest.approx(KERNEL_MS, rel=0.05)


def test_a_device_that_the_script_did_not_initialise_is_left_alone(device, recorded):
    device.initialised = False
    parts = Parts(device.clock)
    with recorded() as profiler:
        for x in parts.loader(5):
            with stepwatch.span("step", sync=True):
                parts.train_on(x)
    assert not device.calls
    assert {phase.device_s for phase in profiler.report().phases.values()} == {None}


def test_the_device_in_use_need_not_be_the_current_one(device, recorded):
    device.index = 1
    parts = on(device)
    with recorded() as profiler:
        for x in parts.loader(20):
            parts.train_on(x)
        device.wait()
    assert device_ms(profiler.report(), 20) == pytest.approx(KERNEL_MS, rel=0.06)
    assert device.current == 0


def test_nothing_is_recorded_or_queried_during_graph_capture(device, recorded):
    parts = on(device)
    with recorded() as profiler:
        for index, x in enumerate(parts.loader(30)):
            device.capturing = index == 3
            with stepwatch.span("step", sync=True):
                parts.train_on(x)
            device.capturing = False
    assert device_ms(profiler.report(), 30) == pytest.approx(KERNEL_MS, rel=0.04)


def test_a_synchronised_span_holds_its_own_work_only(device, recorded):
    with recorded() as profiler:
        device.launch("earlier", 500)
        for name, sync in (("waited", True), ("queued", False)):
            with stepwatch.span(name, sync=sync):
                device.launch(name, 40)
    totals = {span.name: span.total_s for span in profiler.report().spans}
    assert totals == pytest.approx({"waited": 0.04, "queued": 0}, abs=1e-4)
    device.calls.clear()
    with stepwatch.span("nothing records", sync=True):
        assert not device.calls


def test_a_failing_event_switches_off_device_timing_only(device, recorded, monkeypatch, capsys):
    monkeypatch.setattr(device.module.Event, "record", lambda *_: 1 / 0)
    parts = on(device)
    with recorded() as profiler:
        for x in parts.loader(5):
            parts.train_on(x)
    report = profiler.report()
    assert (report.steps.count, report.phases["forward"].device_s) == (5, None)
    assert capsys.readouterr().err.count("warning") == 1
    assert "Device timing is switched off" in notes_of(report)


def test_memory_retries_and_utilisation(device, recorded, monkeypatch):
    device.uuid = "0-1"
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda handle: [])
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {"GPU-0-1": "handle"}.__getitem__)
    rates = {"handle": SimpleNamespace(gpu=85)}
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", rates.__getitem__)
    parts = on(device)
    with recorded() as profiler:
        for x in parts.loader(5):
            parts.train_on(x)
        device.wait()
    used = profiler.report().resources
    assert (used.device_memory_bytes, used.allocator_retries) == (10**9, 2)
    assert used.device_utilization == pytest.approx(0.85)
    assert "85% utilisation" in str(profiler.report())


def test_torchs_accelerator_module_is_not_needed(monkeypatch):
    """Up to torch 2.5 it is absent, and in 2.6 asking it for the device starts the driver."""
    monkeypatch.delattr(torch, "accelerator", raising=False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    assert initialised_check() is torch.cuda.is_initialized
