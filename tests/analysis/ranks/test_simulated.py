"""Ranks side by side, on simulated rank files whose clocks disagree."""

import re
import shutil

import numpy as np
import pytest
from harness import notes_of
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated_ranks import write_job

import stepwatch
from stepwatch.store.rows import BACKWARD, DATA, FORWARD, GC, OPTIMIZER, OTHER

PLACES = {DATA: "data", FORWARD: "forward", BACKWARD: "backward", OPTIMIZER: "the optimizer"}


def healthy(rank, ms):
    pass


def slow(ranks, phase, extra_ms=50, since=0):
    def fault(rank, ms):
        ms[since:, phase] += extra_ms * (rank in ranks)

    return fault


def report_on(folder, ranks, fault, steps=200, **options):
    write_job(folder / "out", ranks, steps, fault, **options)
    return stepwatch.load(folder / "out").report()


@settings(max_examples=25)
@given(
    st.integers(2, 24), st.integers(0, 23), st.sampled_from([*PLACES, OTHER]), st.integers(25, 200)
)
def test_a_straggler_is_named_with_what_it_costs(tmp_path_factory, ranks, rank, phase, extra_ms):
    rank %= ranks
    report = report_on(tmp_path_factory.mktemp("slow"), ranks, slow([rank], phase, extra_ms), 300)
    fixed = report_on(tmp_path_factory.mktemp("fixed"), ranks, healthy, 300)
    finding = report.findings[0]
    assert (finding.kind, finding.rank, report.ranks) == ("straggler", rank, ranks)
    assert f"on node-{rank // 8} " in finding.evidence and "from the start" in finding.evidence
    assert (
        f"is in {PLACES[phase]}" in finding.evidence
        if phase in PLACES
        else "between steps" in finding.evidence
    )
    assert finding.saving_share == pytest.approx(1 - fixed.loop_s / report.loop_s, abs=0.02)
    assert report.rank_spread.outliers[0].rank == rank and fixed.findings == []
    assert sum(phase.share for phase in report.phases.values()) == pytest.approx(1)


def test_a_stragglers_excess_does_not_count_again_in_what_all_ranks_have(tmp_path):
    def fault(rank, ms):
        ms[:, DATA] += 145 if rank == 1 else 45

    straggler, shared = report_on(tmp_path, 3, fault).findings
    assert (straggler.rank, shared.kind, shared.rank) == (1, "input", None)
    assert shared.saving_share == pytest.approx(50 / 244, abs=0.02)
    assert re.search(r"waits (49|50)\.\d ms", shared.evidence)


def test_a_shared_finding_says_whose_figures_it_gives(tmp_path):
    def fault(rank, ms):
        ms[:, DATA] += 145 if rank == 1 else 45
        ms[:, FORWARD] += 0 if rank == 1 else 100

    (shared,) = [x for x in report_on(tmp_path, 3, fault).findings if x.kind == "input"]
    assert shared.evidence.endswith("That is on rank 1, which has the most.")


@pytest.mark.parametrize("phases", [[FORWARD], [BACKWARD], [FORWARD, BACKWARD]])
@pytest.mark.parametrize(
    ("steps", "extra_ms", "is_named"), [(40, 60, False), (40, 120, True), (300, 30, True)]
)
def test_what_uneven_cores_could_do_to_a_short_run_is_only_noted(
    tmp_path, phases, steps, extra_ms, is_named
):
    def fault(rank, ms):
        ms[:, phases] += rank * extra_ms / len(phases)

    report = report_on(tmp_path, 2, fault, steps)
    assert [(x.kind, x.rank) for x in report.findings] == [("straggler", 1)] * is_named
    assert ("The model ran slower on rank 1" in notes_of(report)) != is_named


def test_cores_that_take_turns_at_being_slow_are_no_moving_straggler(tmp_path):
    def fault(rank, ms):
        ms[np.arange(len(ms)) // 10 % 2 == rank, FORWARD : BACKWARD + 1] *= 1.45

    report = report_on(tmp_path, 2, fault, steps=80)
    assert not report.findings and "slower on some ranks" in notes_of(report)


def test_since_when(tmp_path):
    (finding,) = report_on(tmp_path, 4, slow([2], BACKWARD, since=120), steps=300).findings
    assert finding.rank == 2 and "since step 120." in finding.evidence


def test_a_slow_host_names_its_ranks_and_no_single_one(tmp_path):
    def fault(rank, ms):
        ms *= 1.4 if rank // 8 == 2 else 1

    report = report_on(tmp_path, 32, fault)
    (finding,) = report.findings
    assert finding.rank is None and "Ranks 16, 17" in finding.evidence
    assert "on node-2 are" in finding.evidence and "forward and backward alike" in finding.evidence
    text = str(report)
    assert text.count("on node-2") < 8 and max(map(len, text.splitlines())) <= 80


@pytest.mark.process
def test_one_among_many_is_found_before_it_costs_much(tmp_path):
    def fault(rank, ms):
        ms *= 1.1 if rank == 77 else 1

    report = report_on(tmp_path, 130, fault)
    (finding,) = report.findings
    assert (finding.rank, report.ranks, report.steps.count) == (77, 130, 200)
    assert finding.saving_share < 0.1 and report.status == "complete"


@pytest.mark.parametrize("ranks", [2, 3, 20])
@pytest.mark.parametrize("cause", ["garbage collection", "forward and backward alike"])
def test_a_straggler_that_moves(tmp_path, ranks, cause):
    def fault(rank, ms):
        if cause == "garbage collection":
            ms[3 * rank % 20 :: 20, GC] += 300
        else:
            ms[:, [FORWARD, BACKWARD]] *= np.random.default_rng([7, rank]).uniform(
                0.4, 1.6, (200, 1)
            )

    finding = report_on(tmp_path, ranks, fault).findings[0]
    assert (finding.kind, finding.rank) == ("straggler", None)
    assert "changes from step to step" in finding.evidence and cause in finding.evidence


def test_waiting_alike_is_communication(tmp_path):
    (finding,) = report_on(tmp_path, 4, healthy, transfer_ms=60).findings
    assert (finding.kind, finding.rank) == ("communication", None)
    assert finding.saving_share == pytest.approx(60 / 157, abs=0.01)


@pytest.mark.parametrize("ranks", [6, 20])
def test_missing_short_and_damaged_files_leave_a_report_on_the_rest(tmp_path, ranks):
    write_job(out := tmp_path / "out", ranks, 200, slow([0], DATA), transfer_ms=60)
    gone, short, damaged = (next(out.glob(f"rank-{rank}-*")) for rank in (1, 2, 3))
    gone.unlink()
    short.write_bytes(short.read_bytes()[:3000])
    damaged.write_bytes(b"\0" * 100)
    report = stepwatch.load(out).report()
    assert [(x.kind, x.rank) for x in report.findings] == [("straggler", 0)]
    for text in (
        "no steps from ranks 1 and 3",
        "too few steps from rank 2",
        short.name,
        damaged.name,
    ):
        assert text in notes_of(report)


def test_nodes_folders_can_be_named_side_by_side(tmp_path, workspace):
    whole = report_on(tmp_path, 16, slow([9], FORWARD))
    (other := tmp_path / "other").mkdir()
    for rank in range(8, 16):
        shutil.move(next(workspace.out.glob(f"rank-{rank}-*")), other)
    assert stepwatch.load(workspace.out, other).report().findings == whole.findings
    assert "on rank 9" in workspace.stepwatch("report", "out", "other").stdout
    (again := tmp_path / "again").mkdir()
    shutil.copy(next(other.glob("rank-9-*")), again / "rank-9-ffff.frames")
    assert "not nodes of one job" in workspace.stepwatch("report", "other", "again").stderr


def test_a_long_run_is_compared_on_some_of_its_steps(tmp_path):
    (finding,) = report_on(tmp_path, 3, slow([1], DATA, since=20_000), steps=40_000).findings[:1]
    assert finding.rank == 1 and finding.saving_share == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize(("steps", "is_named"), [(50, False), (500, True)])
def test_a_core_that_is_a_little_slower_counts_once_that_lasts(tmp_path, steps, is_named):
    def fault(rank, ms):
        ms *= 1.15 if rank else 1

    assert [x.rank for x in report_on(tmp_path, 2, fault, steps).findings] == [1] * is_named


def test_a_fault_that_passes_or_changes_rank_is_told_as_that(tmp_path):
    def passing(rank, ms):
        ms[30:50, DATA] += 300 * (rank == 1)

    def handed_on(rank, ms):
        ms[(rank - 1) * 100 : rank * 100, DATA] += 100 * bool(rank)

    (finding,) = report_on(tmp_path, 3, passing).findings
    assert finding.rank == 1 and "in 20 steps, from step 30 to 49" in finding.evidence
    finding = report_on(tmp_path, 3, handed_on).findings[0]
    assert (finding.kind, finding.rank) == ("straggler", None) and finding.saving_share > 0.45
