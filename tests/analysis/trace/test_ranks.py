"""Collectives across simulated ranks, whose clocks disagree."""

import pytest
from trace_builder import ALL_REDUCE, FETCH, Builder, report_on, savings

WORK_US = 4000


def job(late_us, transfer_us, ranks=4, steps=5, world_size=None, **args):
    """`late_us(rank, step)` is spent waiting for data. The last to arrive starts the transfer."""
    traces = [
        Builder(rank, world_size or ranks, clock_us=(rank % 2) * 7_000_000) for rank in range(ranks)
    ]
    at = 0
    for step in range(steps):
        end = at + max(late_us(rank, step) for rank in range(ranks)) + WORK_US + transfer_us
        for rank, trace in enumerate(traces):
            start = at + late_us(rank, step)
            trace.step(step, at, end)
            trace.annotation(FETCH, at, start)
            trace.kernel(start + 1, start + 1, start + WORK_US)
            trace.kernel(start + 5, start + WORK_US, end, ALL_REDUCE, stream=9, **args)
        at = end
    return traces


def test_the_late_rank_is_blamed_and_not_those_that_wait(tmp_path):
    sizes = {"Collective name": "allreduce", "In msg nelems": 250, "dtype": "Float"}
    report = report_on(tmp_path, *job(lambda rank, step: 5500 * (rank == 2), 500, **sizes))
    (finding,) = report.findings
    assert (finding.kind, finding.rank) == ("straggler", 2)
    assert finding.saving_share == pytest.approx(0.55)
    assert "'data'" in finding.evidence and "num_workers" in finding.advice
    (collective,) = report.collectives
    assert (collective.name, collective.calls, collective.size_bytes) == ("all_reduce", 5, 5000)
    assert (collective.transfer_s, collective.last_rank) == (pytest.approx(0.0025), 2)
    assert [(x.rank, x.times_last, x.waiting_s) for x in report.rank_waits] == [
        (2, 5, 0),
        *((rank, 0, pytest.approx(0.0275)) for rank in (0, 1, 3)),
    ]


def test_a_straggler_that_moves_has_no_rank(tmp_path):
    report = report_on(tmp_path, *job(lambda rank, step: 5500 * (rank == step % 4), 500))
    assert (report.findings[0].kind, report.findings[0].rank) == ("straggler", None)


def test_ranks_that_wait_alike_are_bound_by_communication(tmp_path):
    report = report_on(tmp_path, *job(lambda rank, step: 0, 6000))
    assert savings(report) == {"communication": pytest.approx(0.6)}
    assert "This is transfer" in report.findings[0].evidence
    assert report.collectives[0].last_rank is None


def test_a_profiler_that_starts_late_is_no_straggler(tmp_path):
    traces = job(lambda rank, step: 50_000 * (rank == 1 and step == 0), 100)
    assert "straggler" not in savings(report_on(tmp_path, *traces))


def test_one_rank_alone_does_not_claim_to_know_transfer(tmp_path):
    report = report_on(tmp_path, job(lambda rank, step: 5500 * (rank == 2), 500)[0])
    assert list(savings(report)) == ["communication"] and report.collectives == []
    assert "give every rank's trace" in report.findings[0].evidence


def test_missing_ranks_are_noted(tmp_path):
    report = report_on(tmp_path, *job(lambda rank, step: 0, 100, ranks=2, world_size=8))
    assert any("Only 2 of 8 ranks" in note for note in report.notes)


def test_a_lost_collective_spoils_only_its_step(tmp_path):
    traces = job(lambda rank, step: 5500 * (rank == 2), 500)
    traces[0].kernel(20_010, 20_020, 20_030, ALL_REDUCE)
    report = report_on(tmp_path, *traces)
    assert (report.collectives[0].calls, report.findings[0].rank) == (4, 2)
    assert any("different numbers" in note for note in report.notes)


def test_sends_and_receives_accuse_no_rank(tmp_path):
    traces = job(lambda rank, step: 5500 * (rank == 2), 500, **{"Collective name": "recv"})
    report = report_on(tmp_path, *traces)
    assert "straggler" not in savings(report) and "differ by design" in " ".join(report.notes)


def test_groups_are_matched_apart(tmp_path):
    traces = job(lambda rank, step: 0, 500, **{"Collective name": "allreduce"})
    for rank, trace in enumerate(traces):
        for event in trace.events:
            event["args"]["Process Group Name"] = str(rank // 2)
    report = report_on(tmp_path, *traces)
    assert [(x.group, x.ranks, x.calls) for x in report.collectives] == [("0", 2, 5), ("1", 2, 5)]


def test_communication_behind_computation_or_a_busy_host_costs_nothing(tmp_path):
    hidden, host_bound = Builder(), Builder()
    for at in range(0, 40_000, 10_000):
        hidden.kernel(at + 1, at + 1, at + 10_000)
        host_bound.operator("aten::slow", at, at + 10_000)
        host_bound.kernel(at + 1, at + 1, at + 2000)
        for trace in (hidden, host_bound):
            trace.kernel(at + 2, at + 2000, at + 9000, ALL_REDUCE, stream=9)
    assert "communication" not in savings(report_on(tmp_path, hidden))
    assert "communication" not in savings(report_on(tmp_path, host_bound))


@pytest.mark.parametrize("late", [{2, 3}, {3, 4, 5, 6, 7}])
def test_several_late_ranks_are_named_together_and_their_cause_counts_once(tmp_path, late):
    report = report_on(tmp_path, *job(lambda rank, step: 5500 * (rank in late), 500, ranks=8))
    (finding,) = report.findings
    assert (finding.kind, finding.rank) == ("straggler", None)
    assert finding.saving_share == pytest.approx(0.55)
    assert f"Ranks {', '.join(map(str, late))} come last" in finding.evidence


def gloo_job(sizes_by_rank=([8], [8]), every=1):
    """Rank 1 is 5 ms late in each step, and gloo closes its ranges after the wait has ended."""
    traces = [Builder(rank, 2) for rank in range(2)]
    for rank, trace in enumerate(traces):
        for step in range(1 + 2 * every):
            at, synchronises = step * 10_000, step % every == 0
            arrival = at + 9000 - 5000 * every * (rank == 0 and synchronises)
            trace.step(step, at, at + 10_000)
            if synchronises:
                for index, size in enumerate(sizes_by_rank[rank]):
                    args = {"Input Dims": [[size]], "Input type": ["float"], "tid": 200 + index}
                    trace.annotation("gloo:all_reduce", max(at, arrival) + index, at + 9400, **args)
            trace.operator("aten::mm", at, max(at, arrival) if synchronises else at + 9000)
            trace.operator("aten::copy_", at + 9100, at + 10_000)
    return traces


def test_a_wait_counts_though_gloo_closes_its_range_late(tmp_path):
    report = report_on(tmp_path, *gloo_job())
    assert report.traces[0].phases["sync"].share == pytest.approx(0.51)
    assert savings(report) == {"straggler": pytest.approx(0.5)}


def test_steps_without_a_collective_count_for_the_share(tmp_path):
    assert savings(report_on(tmp_path, *gloo_job(every=2))) == {"straggler": pytest.approx(0.45)}


def test_gloo_may_start_calls_in_any_order(tmp_path):
    assert report_on(tmp_path, *gloo_job(([8, 16], [16, 8]))).collectives[0].calls == 6


def test_a_host_inside_the_collectives_own_call_is_waiting(tmp_path):
    trace = Builder()
    for at in range(0, 40_000, 10_000):
        trace.kernel(at + 1, at + 1, at + 4000)
        trace.operator("c10d::allreduce_", at + 3990, at + 10_000)
        trace.kernel(at + 4000, at + 4000, at + 10_000, ALL_REDUCE, stream=9)
    assert savings(report_on(tmp_path, trace)) == {"communication": pytest.approx(0.6, abs=0.01)}
