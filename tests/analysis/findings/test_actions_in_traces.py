"""Advice as data, on simulated traces and in a run's windows."""

import pytest
from action_parts import changes
from harness import STORED
from msgspec.structs import replace
from trace_builder import ALL_REDUCE, AUTOGRAD, FETCH, Builder, report_on

import stepwatch
from stepwatch.analysis.reports.windows import ReadWindow, with_windows
from stepwatch.analysis.schema.parts import Scaled
from stepwatch.loading.runs import open_run
from stepwatch.loading.windows import read_window, write_summary
from stepwatch.store.records import WindowRecord

SAFE_EDIT, RISKY_EDIT = ("code", False), ("code", True)
LARGER_BATCHES = ("batch_size", None, Scaled(2), True)
NON_BLOCKING = ("non_blocking", None, True, False)


def steps(build, rank=None):
    trace = Builder(rank, 2)
    for number in range(4):
        trace.step(number, number * 10_000, (number + 1) * 10_000)
        build(trace, number * 10_000)
    return trace


def fetches(name=FETCH):
    def build(trace, at):
        trace.annotation(name, at, at + 6000)
        trace.kernel(at + 6001, at + 6001, at + 10_000)

    return build


def copies(name, size=20_000_000):
    def build(trace, at):
        trace.copy(f"Memcpy {name}", (at, at), at, at + 4000, size)
        trace.kernel(at + 4000, at + 4000, at + 10_000)

    return build


def waits(operator):
    def build(trace, at):
        trace.kernel(at + 1, at + 1, at + 7000)
        if operator:
            trace.operator(operator, at + 100, at + 7001)
        trace.call("cudaStreamSynchronize", at + 102, at + 7000)

    return build


def updates(name="Adam", operator="aten::add_"):
    def build(trace, at):
        trace.kernel(at + 1, at + 1, at + 2000)
        trace.node(at + 100, at + 200)
        trace.kernel(at + 150, at + 2000, at + 3000, tid=AUTOGRAD)
        trace.annotation(f"Optimizer.step#{name}.step", at + 2900, at + 10_000)
        trace.operator(operator, at + 2910, at + 2990)
        trace.kernel(at + 2950, at + 3000, at + 10_000)

    return build


def tiny_kernels(trace, at):
    for start in range(at + 80, at + 10_000, 100):
        trace.kernel(start, start, start + 20)


def reduces(late_us=0):
    def build(trace, at):
        trace.annotation(FETCH, at, at + late_us)
        trace.kernel(at + late_us + 1, at + late_us + 1, at + late_us + 4000)
        trace.kernel(at + late_us + 5, at + late_us + 4000, at + 10_000, ALL_REDUCE, stream=9)

    return build


@pytest.mark.parametrize(
    ("build", "kind", "expected"),
    [
        (fetches(), "input", [("num_workers", 0, 2, False), RISKY_EDIT]),
        (
            fetches(FETCH.replace("SingleProcess", "MultiProcessing")),
            "input",
            [("num_workers", None, Scaled(2), False), RISKY_EDIT],
        ),
        (
            copies("HtoD (Pageable -> Device)"),
            "transfer",
            [("pin_memory", False, True, False), NON_BLOCKING, SAFE_EDIT],
        ),
        (copies("HtoD (Pinned -> Device)"), "transfer", [SAFE_EDIT, RISKY_EDIT]),
        (copies("HtoD (Pageable -> Device)", size=8), "transfer", [SAFE_EDIT]),
        (copies("DtoH (Device -> Pinned)"), "transfer", [SAFE_EDIT]),
        (waits("aten::item"), "device_sync", [SAFE_EDIT]),
        (waits("aten::to"), "device_sync", [NON_BLOCKING, SAFE_EDIT]),
        (waits(None), "device_sync", [SAFE_EDIT]),
        (updates(), "optimizer", [("fused", None, True, False), SAFE_EDIT]),
        (updates(operator="aten::_fused_adam_"), "optimizer", [LARGER_BATCHES, RISKY_EDIT]),
        (
            tiny_kernels,
            "device_idle",
            [LARGER_BATCHES, ("torch.compile.mode", None, "reduce-overhead", False)],
        ),
        (reduces(), "communication", [RISKY_EDIT]),
    ],
)
def test_in_one_trace(tmp_path, build, kind, expected):
    (finding,) = report_on(tmp_path, steps(build)).findings
    assert (finding.kind, changes(finding), finding.advice_saving_share) == (kind, expected, None)


def test_lbfgs_is_no_finding_in_a_trace_either(tmp_path):
    assert report_on(tmp_path, steps(updates("LBFGS"))).findings == []


def test_a_straggler_takes_the_actions_of_the_fault_that_only_it_has(tmp_path):
    (finding,) = report_on(tmp_path, steps(reduces(), 0), steps(reduces(5500), 1)).findings
    assert (finding.kind, finding.rank) == ("straggler", 1)
    assert changes(finding) == [("num_workers", 0, 2, False), RISKY_EDIT]


@pytest.mark.parametrize("is_stored_without", [False, True])
def test_a_windows_finding_has_its_actions_whatever_its_summary_holds(tmp_path, is_stored_without):
    path = steps(copies("HtoD (Pageable -> Device)")).save(tmp_path / "window.json")
    reduced = read_window(path)
    stored = [replace(x, actions=[]) if is_stored_without else x for x in reduced.findings]
    write_summary(path, reduced._replace(findings=stored))

    folder = STORED / "format-1-early"
    record = WindowRecord("saved", "request", 0, 0, steps=4)
    read = [ReadWindow(0, record, read_window(path))]
    report = with_windows(
        stepwatch.load(folder).report(), open_run([folder]).run, read, [], 1, True
    )
    (finding,) = [each for each in report.findings if each.kind == "transfer"]
    assert finding.evidence.startswith("In the operator windows")
    assert changes(finding)[0] == ("pin_memory", False, True, False)
