"""Hangs as devices have them, from simulated records: a waiting rank stands in `.item()`."""

from dataclasses import replace

import msgspec
import pytest
from action_parts import changes
from harness import STORED

import stepwatch
from stepwatch.analysis.ranks.position import RankPosition
from stepwatch.analysis.reports.hang import with_hang
from stepwatch.store.records import (
    CollectiveCall,
    Function,
    Process,
    ProcessId,
    Progress,
    Stall,
    ThreadStack,
)
from stepwatch.store.rows import CHECKPOINT, DATA, OTHER, SYNC

BUFFERS = "_broadcast_coalesced"


def function(name):
    if name in ("barrier", "destroy_process_group"):
        return Function(name, name, "torch/distributed/distributed_c10d.py", 1, "torch", 0)
    return Function(name, name, "train.py", 1, "", 0)


def rank(count, steps, inside=None, phase=OTHER, calls=(), passes=0, evaluates=False, **fields):
    """It stands `inside` a function, or with none has ended. A call is a number, name and place."""
    frames = [(function(name), 7) for name in ("main", inside) if name]
    stall = Stall(0, 20 * 10**9, phase, evaluates, False, [ThreadStack("", frames)])
    calls = [CollectiveCall(number, name, function(place), 9) for number, name, place in calls]
    standing = RankPosition(
        info=None,
        steps=steps,
        without_backward=0,
        passed_over=0,
        has_loader=True,
        progress=Progress(count, passes, 0, calls),
        stall=stall if inside else None,
        outcome=None if inside else "complete",
        has_ended=not inside,
        was_signalled=False,
        active_s=20,
        has_schemes=False,
    )
    return replace(standing, **fields)


@pytest.fixture(scope="module", params=["running", "killed"])
def judge(request):
    stored = stepwatch.load(STORED / "format-1-ranks").report()
    steps = msgspec.structs.replace(stored.steps, count=60.5, updates=60.5)
    report = msgspec.structs.replace(stored, status=request.param, steps=steps, findings=[])

    def judge(*ranks):
        process = ProcessId("elsewhere", 0, 1, 0)
        infos = [Process(process, 0, at, 0, 0, "", {}, len(ranks)) for at in range(len(ranks))]
        return with_hang(report, [replace(x, info=y) for x, y in zip(ranks, infos, strict=True)])

    return judge


AHEAD = rank(63, 61, "log_loss")
AT_BARRIER = {"inside": "barrier", "phase": SYNC, "calls": [(62, "barrier", "main")]}
VALIDATES = {"inside": "validate", "evaluates": True, "passes": 1}


@pytest.mark.parametrize(
    "early",
    [
        rank(62, 60),
        rank(62, 60, "destroy_process_group"),
        rank(63, 60, passes=1, **AT_BARRIER),
        rank(63, 60, has_loader=False, **AT_BARRIER),
        rank(64, 60, calls=[(62, BUFFERS, "validate")], **VALIDATES),
    ],
    ids=["ended", "in destroy", "in a barrier", "with no loader", "validating"],
)
def test_a_rank_that_ran_out_of_batches_is_named_wherever_it_went(judge, early):
    report = judge(AHEAD, early)
    (hang,) = report.findings
    assert (hang.rank, hang.where, report.steps.count, report.steps.updates) == (1, None, 60, 60)
    assert "Rank 1 left the loop after 60 steps" in hang.evidence and "join()" in hang.advice
    assert changes(hang) == [("drop_last", None, True, True), ("code", False), ("code", True)]
    assert "log_loss" not in hang.evidence


@pytest.mark.parametrize(
    "other",
    [
        rank(62, 60, "destroy_process_group", passes=1),
        rank(63, 60, passes=1, **AT_BARRIER),
        rank(65, 60, "log_loss", calls=[(62, "allreduce", "log_loss")], passes=1),
    ],
    ids=["in destroy", "in a barrier", "further ahead"],
)
def test_a_validation_that_is_stuck_in_a_broadcast_is_not_excused(judge, other):
    (hang,) = judge(rank(63, 60, calls=[(62, BUFFERS, "validate")], **VALIDATES), other).findings
    assert (hang.rank, hang.where.function) == (0, "validate") and "model.module" in hang.advice


@pytest.mark.parametrize("others", [1, 2])
@pytest.mark.parametrize("phase", [OTHER, DATA])
def test_the_rank_that_is_behind_is_named_with_its_line(judge, others, phase):
    (hang,) = judge(*[AHEAD] * others, rank(62, 60, "read_shard", phase)).findings
    assert (hang.rank, hang.where.function) == (others, "read_shard")
    assert "log_loss" not in hang.evidence and "timeout" not in hang.advice


def test_an_extra_collective_in_the_loop_is_not_taken_for_uneven_batches(judge):
    (hang,) = judge(AHEAD, rank(63, 60, **AT_BARRIER)).findings
    assert hang.rank == 1 and "rank 1 called barrier, in main" in hang.evidence


def test_of_two_ranks_that_each_made_a_call_of_their_own_neither_is_named(judge):
    gathers = rank(63, 60, "log_loss", calls=[(62, "allgather", "log_loss")])
    (hang,) = judge(gathers, rank(63, 60, **AT_BARRIER)).findings
    assert hang.rank is None and "all-gather" in hang.evidence and "barrier" in hang.evidence


def test_a_rank_that_failed_is_not_said_to_have_run_out(judge):
    (hang,) = judge(AHEAD, rank(62, 60, outcome="failed")).findings
    assert hang.rank == 1 and "Rank 1 failed after 60 steps" in hang.evidence


@pytest.mark.parametrize(
    "busy",
    [
        rank(62, 60, "write", CHECKPOINT),
        rank(62, 60, calls=[(59, BUFFERS, "main")], **VALIDATES),
        rank(62, 60, outcome="interrupted"),
    ],
    ids=["checkpoint", "validation", "at work until it was stopped"],
)
@pytest.mark.parametrize(
    "other",
    [
        rank(63, 61, "log_loss", calls=[(59, BUFFERS, "main")], passes=1),
        rank(63, 60, "barrier", SYNC, [(59, BUFFERS, "main"), (62, "barrier", "main")], passes=1),
        rank(63, 60, calls=[(59, BUFFERS, "main"), (62, BUFFERS, "validate")], **VALIDATES),
    ],
    ids=["training", "in a barrier", "validating through the wrapper"],
)
def test_honest_work_that_others_wait_for_is_no_hang(judge, busy, other):
    progress = msgspec.structs.replace(busy.progress, calls=other.progress.calls[:1])
    report = judge(replace(busy, progress=progress), other)
    assert not report.findings and "may well take long" in report.verdict


def test_without_counts_a_rank_that_ended_is_named_by_the_others_waiting(judge):
    (hang,) = judge(rank(None, 61, "barrier", SYNC), rank(None, 60)).findings
    assert hang.rank == 1 and "left the loop after 60 steps" in hang.evidence
