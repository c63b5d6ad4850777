"""Kinds, lines and verdicts, on snapshots from the emulated GPU and from a simulated allocator."""

import json

import pytest
from snapshot_parts import (
    BACKWARD,
    EMULATED,
    FORWARD,
    MAIN,
    MIB,
    NATIVE,
    TORCH,
    UPDATE,
    ZERO_GRAD,
    Allocator,
    frame,
    kinds_of,
    report_on,
    saved,
)


def emulated(name):
    truth = json.loads((EMULATED / f"{name}.json").read_text())
    return report_on(EMULATED / f"{name}.pickle"), truth


@pytest.fixture
def reported(tmp_path):
    return lambda allocator: report_on(saved(tmp_path, allocator.snapshot()))


@pytest.mark.parametrize("name", ["mlp_adam", "python_stacks", "fragmented"])
def test_the_totals_are_torchs_own(name):
    report, truth = emulated(name)
    (device,) = report.devices
    assert device.peak.allocated_bytes == truth["peak"]
    assert device.max_reserved_bytes == truth["max_reserved"]
    assert device.final.allocated_bytes == truth["final"]
    for rows in (device.kinds, device.lines):
        assert sum(each.size_bytes for each in rows) == truth["peak"]


def test_the_kinds_are_those_of_the_scripts_tensors():
    report, truth = emulated("mlp_adam")
    kinds = kinds_of(report.devices[0])
    for kind in ("parameters", "gradients", "optimizer_state"):
        assert kinds.pop(kind) == truth[kind]
    assert list(kinds) == ["other"]
    top = report.devices[0].lines[0]
    assert (top.function, top.file, top.blocks) == ("mark", "/project/record_snapshot.py", 1)


def test_without_native_frames_a_backward_pass_is_unknown_but_for_what_zero_grad_frees():
    report, truth = emulated("python_stacks")
    without = {x.kind: x.blocks for x in report.devices[0].lines if x.function == "(no stack)"}
    assert without == {"unknown": 3, "gradients": 2}
    assert kinds_of(report.devices[0])["optimizer_state"] == truth["optimizer_state"]
    assert "max_entries dropped its start" in report.notes[0]


def test_a_failure_with_enough_free_in_pieces_is_fragmentation():
    report, _ = emulated("fragmented")
    (oom,) = report.devices[0].ooms
    assert (oom.cause, oom.requested_bytes, oom.where.function) == (
        "fragmentation",
        300 * MIB,
        "fragment",
    )
    assert (oom.state.free_bytes, oom.state.largest_free_bytes) == (8 * 49 * MIB, 49 * MIB)
    assert "expandable_segments:True" in report.advice[0]


def half_used(expandable=False):
    """Eight segments of 100 MiB, with 49 free in each."""
    allocator = Allocator(expandable)
    for piece in [allocator.alloc(100 * MIB) for _ in range(8)]:
        allocator.free(piece)
    for _ in range(8):
        allocator.alloc(51 * MIB, FORWARD)
    return allocator


@pytest.mark.parametrize(
    ("request_mib", "device_free_mib", "is_private", "cause", "advice"),
    [
        (500, 10, False, "full", "torch.utils.checkpoint"),
        (60, 10, False, "fragmentation", "expandable_segments"),
        (60, 10, True, "unusable", None),
        (40, 10, False, "unusable", None),
        (60, 900, False, "limit", None),
    ],
)
def test_a_failure_gets_only_the_advice_that_fits(
    tmp_path, request_mib, device_free_mib, is_private, cause, advice
):
    allocator = half_used()
    allocator.fail(request_mib * MIB, device_free_mib * MIB)
    snapshot = allocator.snapshot(dropped=32)
    for segment in snapshot["segments"]:
        segment["segment_pool_id"] = (0, int(is_private))
    report = report_on(saved(tmp_path, snapshot))
    assert report.devices[0].ooms[0].cause == cause
    assert [advice in each for each in report.advice] == [True] * bool(advice)


@pytest.mark.parametrize("expandable", [False, True])
def test_gaps_at_the_peak_are_fragmentation_unless_segments_are_expandable(reported, expandable):
    allocator = half_used(expandable)
    allocator.alloc(450 * MIB)
    report = reported(allocator)
    assert ("fragmented" in report.verdict) == bool(report.advice) == (not expandable)


def test_gaps_after_the_peak_are_no_reason_for_advice(reported):
    report = reported(half_used())
    assert report.devices[0].final.fragmented_bytes == 8 * 49 * MIB and not report.advice


@pytest.mark.parametrize(("blocks", "is_named"), [(40, True), (4, False)])
def test_many_blocks_of_one_line_may_be_piling_up(reported, blocks, is_named):
    allocator = Allocator()
    for _ in range(blocks):
        allocator.alloc(MIB, MAIN)
    report = reported(allocator)
    assert ("piling up" in report.verdict, bool(report.advice)) == (is_named, is_named)


def test_what_outlives_its_pass_is_told_from_temporaries(reported):
    allocator = Allocator()
    activation = allocator.alloc(1024, FORWARD)
    gradient, scratch = allocator.alloc(2048, BACKWARD), allocator.alloc(4096, BACKWARD)
    allocator.free(allocator.alloc(512 * 100, BACKWARD), list(BACKWARD))
    allocator.free(scratch, list(BACKWARD))
    allocator.free(activation, BACKWARD)
    allocator.alloc(512, UPDATE)
    allocator.free(gradient, MAIN)
    kinds = kinds_of(reported(allocator).devices[0])
    assert kinds == {"activations": 1024, "gradients": 2048, "other": 4096 + 51200}


@pytest.mark.parametrize(("stack", "kind"), [(BACKWARD, "gradients"), (UPDATE, "optimizer_state")])
def test_what_a_failed_pass_left_behind_is_unknown(reported, stack, kind):
    allocator = Allocator()
    allocator.alloc(512, stack)
    assert kinds_of(reported(allocator).devices[0]) == {kind: 512}
    allocator.fail(99 * MIB, 0)
    assert kinds_of(reported(allocator).devices[0]) == {"unknown": 512}


@pytest.mark.parametrize(
    ("stack", "kind"),
    [
        ([], "unknown"),
        ([frame("__init__"), frame("main")], "unknown"),
        ([frame("load", f"{TORCH}/serialization.py"), frame("main")], "unknown"),
        ([frame("_apply", r"C:\env\Lib\site-packages\torch\nn\modules\module.py")], "parameters"),
        ([frame("_apply", "/project/transforms.py")], "other"),
        ([frame("training_step"), frame("closure"), *UPDATE], "other"),
        ([*FORWARD, frame("closure"), *UPDATE], "activations"),
        ([frame("_pre_forward", f"{TORCH}/nn/parallel/distributed.py"), *FORWARD], "other"),
        ([frame("at::cuda::getCurrentCUDABlasHandle()", "??", 0), *FORWARD], "other"),
    ],
)
def test_a_stack_gives_its_kind(reported, stack, kind):
    allocator = Allocator()
    allocator.alloc(512, stack)
    assert kinds_of(reported(allocator).devices[0]) == {kind: 512}


def test_a_category_and_zero_grad_outweigh_the_stack(reported):
    allocator = Allocator()
    allocator.alloc(512, FORWARD, category="parameter")
    allocator.free(allocator.alloc(1024, []), ZERO_GRAD)
    assert kinds_of(reported(allocator).devices[0]) == {"parameters": 512, "gradients": 1024}


@pytest.mark.parametrize(
    ("stack", "function"),
    [
        ([NATIVE, frame("linear", f"{TORCH}/f.py"), frame("inner"), frame("outer")], "inner"),
        ([frame("<listcomp>"), frame("outer")], "outer"),
        ([frame("operator()", "functional"), frame("main", "/project/bin/train")], "main"),
        ([frame("cell", "<ipython-input-3-abc>")], "cell"),
        ([NATIVE, frame("linear", f"{TORCH}/f.py")], "linear"),
        ([frame("_PyEval_EvalFrame", "/src/Python/ceval.c")], "(no Python frame)"),
        (BACKWARD, "(the backward pass)"),
    ],
)
def test_a_block_goes_to_the_users_innermost_line(reported, stack, function):
    allocator = Allocator()
    allocator.alloc(512, stack)
    assert [x.function for x in reported(allocator).devices[0].lines] == [function]
