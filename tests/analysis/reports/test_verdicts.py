"""A verdict claims only what was seen, and a finding accounts for its phase."""

import contextlib

import pytest
from loop_parts import Parts
from sample_parts import FETCH, IN_PYTHON, MODULE, UPDATE, Seen, library, own, passes, report_with

import stepwatch
from stepwatch.render.terminal.run import run_text
from stepwatch.store.samples import State

BOUND, NOTHING_ELSE = "bound by the model's own computation", "Nothing else is worth 10%"


@pytest.fixture
def trained(clock, recorded):
    """The passes take 10 ms. Other work can come before or after them, in a span or not."""

    def run(before_ms=0.0, after_ms=0.0, data_ms=0.0, spans=(), set_up_calls=0):
        def span(name):
            return stepwatch.span(name) if name in spans else contextlib.nullcontext()

        with recorded(sample_rate=0) as profiler:
            parts = Parts(clock)
            for _ in range(set_up_calls):
                with span("log"):
                    clock.tick(1)
            for x in parts.loader(200, data_ms=data_ms):
                with span("step"):
                    with span("augment"):
                        clock.tick(before_ms)
                    with span("passes"):
                        with span("model"):
                            loss = parts.model(x)
                        loss.backward()
                        parts.optimizer.step()
                    with span("after"), span("log"):
                        clock.tick(after_ms)
        return profiler

    return run


def helper(phase, count, name="augment", callee="", state=State.RUNNING, span="", line=3):
    caller = own("<module>", 9 if phase == "forward" else 13)
    return Seen(phase, count, [caller, own(name, line, callee)], state, span)


def test_a_loop_that_was_seen_to_be_the_model_is_bound_by_it(trained):
    verdict = report_with(trained(), passes()).verdict
    assert f"{BOUND}, which is 100%" in verdict and NOTHING_ELSE in verdict


def test_tensor_code_beside_the_model_is_not_counted_as_the_model(trained):
    seen = [*passes(), helper("forward", 42, callee="torch.roll")]
    report = report_with(trained(before_ms=1.4), seen)
    assert not report.findings and NOTHING_ELSE not in report.verdict
    assert report.verdict.endswith(
        "88% of the loop. Beside it, 12% is tensor operations outside any module in augment "
        "(train.py:3), mostly torch.roll."
    )


def test_a_phase_with_no_samples_is_not_seen_to_be_the_model(trained):
    report = report_with(trained(before_ms=12), passes(forward=0))
    assert BOUND not in report.verdict and "68% is the phase 'forward'" in report.verdict


@pytest.mark.parametrize(("times", "is_sure"), [(1, False), (30, True)])
def test_nothing_else_takes_enough_samples_to_say(trained, times, is_sure):
    seen = [*passes(), helper("forward", 24, callee="numpy.sort")]
    seen = [each._replace(count=each.count * times // 3) for each in seen]
    report = report_with(trained(before_ms=0.8), seen)
    assert not report.findings and (NOTHING_ELSE in report.verdict) == is_sure
    assert is_sure or "7% is augment (train.py:3), mostly numpy.sort" in report.verdict


@pytest.mark.parametrize(("held", "released", "is_python"), [(40, 1, True), (28, 14, False)])
def test_tiny_tensor_operations_are_not_python_code(trained, held, released, is_python):
    seen = [*passes(), helper("forward", held, state=IN_PYTHON), helper("forward", released)]
    findings = report_with(trained(before_ms=1.4), seen).findings
    assert [each.where.function for each in findings] == ["augment"] * is_python


@pytest.mark.parametrize(("indexing", "is_python"), [(15, True), (50, False)])
def test_slicing_tensors_in_the_model_is_not_python_code(trained, indexing, is_python):
    def line(count, callee):
        frames = [*passes()[0].frames, own("Net.forward", 3, callee)]
        return Seen("forward", count, frames, IN_PYTHON)

    seen = [*passes(), line(indexing, ".[]"), line(60 - indexing, "")]
    assert bool(report_with(trained(before_ms=2), seen).findings) == is_python


def test_a_few_samples_that_agree_by_chance_make_no_finding(trained):
    def line(number, state):
        return Seen("forward", 4, [*passes()[0].frames, own("Net.forward", number)], state)

    states = [IN_PYTHON, State.RUNNING] * 15
    seen = [*passes(forward=0), *(line(at, state) for at, state in enumerate(states))]
    assert report_with(trained(before_ms=6), seen).findings == []


@pytest.mark.parametrize(("phase", "inner"), [("forward", MODULE), ("optimizer", UPDATE)])
def test_a_torn_stack_changes_nothing(trained, phase, inner):
    logging = helper("other", 60, "log", "torch.histc")
    seen, profiler = [*passes(), logging], trained(after_ms=2)
    torn = Seen(phase, 1, [*logging.frames, *inner])
    whole, with_torn = (report_with(profiler, each).findings for each in (seen, [*seen, torn]))
    assert whole[0].where.function == "log" and with_torn == whole


def test_a_span_outside_the_model_is_a_finding_without_samples(trained):
    every = ("step", "passes", "model", "after", "log")
    (finding,) = trained(after_ms=1.6, spans=every).report().findings
    assert (finding.kind, finding.saving_share) == ("host_code", pytest.approx(0.138, abs=0.002))
    assert finding.evidence.startswith("The span 'log' takes 1.60 ms a step")


@pytest.mark.parametrize("set_up_calls", [0, 1000, 3000])
def test_spans_around_the_model_or_before_the_loop_are_no_finding(trained, set_up_calls):
    spans = ("step", "passes", "model", "log")
    assert trained(after_ms=0.5, spans=spans, set_up_calls=set_up_calls).report().findings == []


def test_a_span_that_only_samples_could_judge_is_named_in_the_verdict(trained):
    report = trained(before_ms=2, spans=("step", "augment")).report()
    assert not report.findings and "span is 'augment' (17%)" in report.verdict


def test_a_span_joins_functions_that_are_each_too_small(trained):
    seen = [helper("forward", 20, x, "numpy.sort", span="augment") for x in ("a", "b", "c")]
    (finding,) = report_with(trained(2, spans=["augment"]), [*passes(), *seen]).findings
    assert finding.evidence.startswith("The span 'augment' takes")
    assert finding.saving_share == pytest.approx(1 / 6, abs=0.005)


def test_a_span_and_its_function_are_one_finding(trained):
    seen = [*passes(), helper("other", 60, "log", "numpy.sort", span="log")]
    (finding,) = report_with(trained(after_ms=2, spans=["log"]), seen).findings
    assert (
        finding.where.function == "log" and "in the span 'log', which takes 17%" in finding.evidence
    )


def test_a_span_that_the_samples_missed_still_counts(trained):
    report = report_with(trained(before_ms=2, spans=["augment"]), passes())
    assert "17% is the span 'augment'" in report.verdict and "83% of the loop" in report.verdict


def test_a_finding_far_below_its_phase_says_why(trained):
    fetch = [own("<module>", 8), *FETCH]
    seen = [
        Seen("data", 100, [*fetch, own("Rows.__getitem__", 3)], IN_PYTHON),
        Seen("data", 200, [*fetch, library("torch/utils/data/_utils/collate.py", "collate")]),
    ]
    (finding,) = report_with(trained(data_ms=15), [*passes(), *seen]).findings
    assert finding.saving_share == pytest.approx(0.2, abs=0.005)
    assert "Data is 60% of the loop, but 40% is torch's own indexing" in finding.evidence


@pytest.mark.parametrize("cause", ["data_ms", "after_ms"])
def test_no_saving_is_the_whole_loop(trained, cause):
    profiler = trained(**{cause: 10_000})
    seen = [*passes(), helper("other", 600, "log", "time.sleep")]
    report = report_with(profiler, seen) if cause == "after_ms" else profiler.report()
    assert report.findings[0].saving_share == 0.99
    assert "100%" not in run_text(report).partition("Steps")[0]


def test_a_helper_that_calls_the_model_is_not_all_the_model(trained):
    calling = Seen("forward", 40, [own("<module>", 9), own("batch_loss", 8, ".model"), *MODULE])
    shuffling = Seen("forward", 200, [own("<module>", 9), own("batch_loss", 7, "torch.randperm")])
    verdict = report_with(trained(before_ms=8), [*passes(), calling, shuffling]).verdict
    assert NOTHING_ELSE not in verdict and "torch.randperm" in verdict
