"""Runs that were recorded on the emulator, beside its truth. Most are of diagnosis/cuda's scripts.

They have real stack samples, and need no CUDA build. The `early` ones hold `DeviceRows`.
"""

import json

import pytest
from harness import ROOT
from msgspec.structs import replace

import stepwatch
from stepwatch.analysis.reports import windows

STORED = ROOT / "tests" / "stored" / "emulated-gpu"
TRUTH = json.loads((STORED / "truth.json").read_text())
FAULTS = {  # the top finding's kind, rank and function
    "early-item_before_loading": ("device_sync", None, "train"),
    "early-narrow_blocks": ("launch_bound", None, "forward"),
    "nan_check": ("device_sync", None, "count_nan"),
    "pageable_table": ("transfer", None, "look_up"),
    "narrow_blocks": ("launch_bound", None, "forward"),
    "recurrence": ("launch_bound", None, "forward"),  # one line holds all of its launches
    "ranks_slow_gpu": ("straggler", 1, None),
    "ranks_alternating_lengths": ("straggler", None, None),
    "ranks_slow_link": ("communication", None, None),
    "cpu_table": ("host_code", None, "table"),  # tensor operations on the CPU, inside the model
    "cpu_augmentation": ("host_code", None, "augment"),  # the same, in lines before the model
    "simulator": ("host_code", None, "spin"),  # which needs the action that it waits for
    "rare_kernel": ("spikes", None, None),  # a large product in every 60th step, with no wait
    "rank_0_logs": ("straggler", 0, "log_images"),  # for 200 ms in every 8th step
}
HEALTHY = sorted(TRUTH.keys() - FAULTS.keys())


@pytest.fixture
def no_nvml(monkeypatch):
    monkeypatch.setattr("stepwatch.analysis.run.device.times.utilization_in", lambda *_: None)


@pytest.fixture(params=["NVML", "no NVML"])
def with_and_without_nvml(request):
    if request.param == "no NVML":
        request.getfixturevalue("no_nvml")


def report_on(name):
    return stepwatch.load(STORED / name).report()


def top(report):
    found = next(iter(report.findings), None)
    return found and (found.kind, found.rank, found.where and found.where.function)


@pytest.mark.parametrize("name", TRUTH)
def test_the_verdict_and_the_figures_are_true(name):
    report, truth = report_on(name), TRUTH[name]
    assert top(report) == FAULTS.get(name) and len(report.findings) <= 1
    assert report.device_busy_share == pytest.approx(truth["busy"], abs=0.03)
    assert sum(x.device_s for x in report.phases.values()) == pytest.approx(report.loop_s)
    # The host's time in a copy is the copy's own. Launches into a full queue can't be told apart.
    waited = sum(x.device_wait_s for x in report.phases.values()) / report.loop_s
    assert -0.03 < waited - (truth["waiting"] - truth["copy"]) < 0.2
    assert not any("failed" in note for note in report.notes)


@pytest.mark.parametrize("name", [name for name in TRUTH if not name.startswith("early")])
def test_the_verdict_needs_no_nvml(name, no_nvml):
    report = report_on(name)
    assert (top(report), report.device_busy_share) == (FAULTS.get(name), None)


@pytest.mark.parametrize("name", HEALTHY)
def test_waiting_is_blamed_on_no_function_hook_or_phase(name):
    report = report_on(name)
    assert report.bound == "device"
    assert max(x.share for x in report.functions if x.phase != "data") < 0.05
    assert all(x.host_s < 0.1 * report.loop_s for x in report.spans)
    lines = str(report).splitlines()
    first = next(at for at, line in enumerate(lines) if line.startswith("Phase")) + 1
    assert lines[first].startswith("backward")


def test_compare_and_top_go_by_the_gpu(cli):
    runs = STORED / "tqdm_postfix", STORED / "lightning_progress_bar"
    compared = json.loads(cli("compare", *runs, "--json"))
    assert [x["name"] for x in compared["device_phases"][:2]] == ["backward", "forward"]
    assert compared["phases"][0]["name"] == "waiting for the GPU"
    assert all(abs(x["change_s"]) < 0.005 for x in compared["phases"][1:] + compared["functions"])
    live = cli("top", "--once", runs[0])
    assert "Bound by    The GPU" in live and "waiting for the GPU" in live


def test_windows_do_not_report_the_same_idle_time_again():
    report = report_on("narrow_blocks")
    in_windows = [
        replace(report.findings[0], kind=kind) for kind in ("device_idle", "transfer", "straggler")
    ]
    kinds = {each.kind for each in windows._findings(report, in_windows, report.windows, True)}
    assert kinds == {"launch_bound", "straggler"}


def test_rare_pauses_count_for_no_more_than_they_took():
    """Most of them fell in the steps that both ranks timed. Without them it is 43% faster."""
    assert report_on("rank_0_logs").findings[0].saving_share == pytest.approx(0.43, abs=0.05)


def test_a_model_that_was_left_on_the_cpu_is_not_launch_bound():
    report = report_on("model_on_cpu")
    assert (report.findings, report.bound, report.device_busy_share) == ([], "host", None)
    assert any("the model that it trains is on the CPU" in note for note in report.notes)


def test_a_copy_that_waits_for_the_forward_pass_is_no_transfer():
    """Recorded without NVML. One of its two samples in a module is the loss's, after that wait."""
    report = report_on("labels_after_forward")
    assert (report.findings, report.bound) == ([], "device")


def test_no_queue_is_full_where_the_device_has_caught_up(with_and_without_nvml):
    """By chance, its samples show as little Python between launches as a full queue's would."""
    report = report_on("narrow_linears")
    assert (report.bound, top(report)) == ("host", ("launch_bound", None, "step"))
    assert sum(x.device_wait_s for x in report.phases.values()) < 0.01 * report.loop_s


def test_with_no_backward_pass_one_long_line_has_two_possible_causes(with_and_without_nvml):
    """It launches 300 tiny kernels a step, and never waits."""
    report = report_on("recurrence_inference")
    assert (report.bound, top(report)) == ("host", ("host_code", None, "forward"))
    assert "or it launches many tiny kernels" in report.findings[0].evidence


def test_a_line_that_fills_the_queue_is_no_work_on_the_cpu(with_and_without_nvml):
    report = report_on("large_recurrence")
    assert (report.bound, report.findings) == ("device", [])


def test_nvml_tells_a_line_of_operators_from_a_wait():
    """The GPU was busy for 17% of the loop, and the host never waited."""
    report = report_on("operators_alone")
    assert [each.kind for each in report.findings] == ["launch_bound"]
    assert report.findings[0].saving_share == pytest.approx(0.83, abs=0.03)
    assert sum(x.device_wait_s for x in report.phases.values()) < 0.01 * report.loop_s


@pytest.mark.parametrize("name", ["operators_alone", "masks_at_both_ends"])
def test_launches_and_waits_that_look_alike_without_nvml_get_no_verdict(name, no_nvml):
    report = report_on(name)
    assert (report.bound, report.findings) == (None, [])
    assert any("which only NVML could tell" in note for note in report.notes)
