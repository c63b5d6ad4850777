"""`stepwatch compare`. benchmarks/compare_gate.py tries it on real runs."""

import json
import time

import numpy as np
import pytest
import torch
from harness import HOSTILE
from hypothesis import given
from hypothesis import strategies as st
from loop_parts import Parts
from markdown_it import MarkdownIt
from trace_builder import Builder

import stepwatch
from stepwatch.analysis.compare.changes import compare
from stepwatch.analysis.compare.sides import MeasuredSide
from stepwatch.render.terminal.comparison import as_markdown, as_text


def side(step_s, **tables):
    return MeasuredSide("runs", "run", 1, np.asarray(step_s, float), tables, {})


def drifting(draw, count=2000, alike=0.98, spread=0.1):
    """Steps whose noise lasts for about fifty of them."""
    noise = draw.normal(0, spread * (1 - alike**2) ** 0.5, count)
    noise[0] = draw.normal(0, spread)
    for at in range(1, count):
        noise[at] += alike * noise[at - 1]
    return 1 + noise


def test_the_interval_holds_the_truth_though_steps_are_correlated():
    draw = np.random.default_rng(0)
    pairs = [(drifting(draw), 1.2 * drifting(draw)) for _ in range(200)]
    steps = [compare(side(a), side(b), None).step for a, b in pairs]
    assert 0.92 <= np.mean([x.low_share <= 0.2 <= x.high_share for x in steps]) <= 0.995
    naive = [abs(b.mean() / 1.2 - a.mean()) < 2.8 * a.std() / len(a) ** 0.5 for a, b in pairs]
    assert np.mean(naive) < 0.4


STEPS = np.arange(600)
NOISE = np.random.default_rng(1).normal(1, 0.02, (2, 600))
BUSY = 1 + 0.6 * (STEPS // 150 % 2)


@pytest.mark.parametrize(
    ("before", "after", "fails"),
    [
        (1, 1.25, True),
        (1, 1.13, True),
        (1, 1.07, False),
        (1.25, 1, False),
        (1, BUSY, False),
        (BUSY, 1.25, True),
        (1, 1 + 12.5 * (STEPS % 50 == 7), True),  # a pause now and then
        (1, 1 + STEPS / 100, True),  # ever slower
        (1 + 20 * (STEPS % 50 == 7), 1.15, False),  # slower steps, for no pauses
        (1 + STEPS % 2, 2 - STEPS % 2, False),  # accumulation
        (1 + 3 * (STEPS % 4 == 0), 1 + 5 * (STEPS % 4 == 0), True),
    ],
)
def test_the_gate(before, after, fails):
    assert compare(side(before * NOISE[0]), side(after * NOISE[1]), 0.1).gate.failed == fails


@pytest.mark.parametrize(
    ("extra", "is_everywhere", "fails"),
    [
        (STEPS >= 300, False, True),
        (200 * (STEPS % 300 == 150), False, True),
        (STEPS >= 300, True, False),
        (200 * (STEPS == 150), False, False),
    ],
)
def test_an_uneven_cost_fails_if_it_is_in_one_place_and_comes_again(extra, is_everywhere, fails):
    def phases(*seconds):
        return {
            (name, None): x
            for name, x in zip(("data", "forward", "backward"), seconds, strict=True)
        }

    more = extra.mean()
    slower = (
        phases(0.6, 0.2 + more / 2, 0.2 + more / 2)
        if is_everywhere
        else phases(0.6 + more, 0.2, 0.2)
    )
    found = compare(
        side(NOISE[0], phases=phases(0.6, 0.2, 0.2)), side(NOISE[1] + extra, phases=slower), 0.1
    )
    assert found.gate.failed == fails and "No change" not in found.verdict


def paced(pace, noise, factors=(1, 1, 1), logging_s=0.0, shift=40):
    """A run on a machine whose pace multiplies all of its work, at other steps in each run."""
    work = dict(
        zip(
            ("forward", "backward", "optimizer"), np.multiply(factors, (0.3, 0.5, 0.2)), strict=True
        )
    )
    slowness = np.roll(pace * np.ones(len(STEPS)), shift * noise) * NOISE[noise]
    parts = {("train", "a.py"): sum(work.values()), ("log", "a.py"): logging_s}
    phases = {(name, None): x for name, x in (work | {"other": logging_s}).items()}
    return side(
        slowness * sum(parts.values()),
        phases={key: x * slowness.mean() for key, x in phases.items() if x},
        functions={key: x * slowness.mean() for key, x in parts.items() if x},
    )


BURSTS = 1 + 0.6 * (STEPS // 20 % 5 == 0)


@pytest.mark.parametrize(
    ("before", "after", "changes", "fails", "verdict"),
    [
        (BURSTS, 1.3 * BURSTS, {}, False, "The main phases changed alike"),
        (1.3 * BURSTS, BURSTS, {}, False, "The main phases changed alike"),
        (1, 1.3, {}, True, "A step is 30."),  # nothing says that this machine's pace can change
        (BURSTS, 2.2 * BURSTS, {}, True, "slower"),
        (BURSTS, BURSTS, {"factors": (1.3, 1.3, 1)}, True, "slower"),
        (BURSTS, 1.3 * BURSTS, {"logging_s": 0.25}, True, "The largest part is log"),
        (
            1.3 * BURSTS,
            BURSTS,
            {"logging_s": 0.25},
            True,
            "it is 25.0% slower. The largest part is log",
        ),
        (1.3 * BURSTS, BURSTS, {"logging_s": 0.07}, False, "faster"),
        (BURSTS, BURSTS, {"factors": (0.6, 0.6, 1)}, False, "faster"),
        (BURSTS, BURSTS, {"factors": (1, 0.5, 1), "logging_s": 0.25}, False, "No change"),
        (1.3, 1, {"logging_s": 0.25}, False, "faster"),
    ],
)
def test_what_all_phases_share_is_the_machines_if_its_pace_swings(
    before, after, changes, fails, verdict
):
    found = compare(paced(before, 0), paced(after, 1, **changes), 0.1)
    assert found.gate.failed == fails and verdict in found.verdict
    assert found.step.low_share <= found.step.change_share <= found.step.high_share


@given(st.floats(0.65, 1.55), st.sampled_from([0, 0.02, 0.1]))
def test_the_machines_pace_alone_is_never_a_change(pace, threshold):
    found = compare(paced(BURSTS, 0), paced(pace * BURSTS, 1), threshold)
    assert not found.gate.failed and found.step.low_share < 0 < found.step.high_share


def phased(seed, pace=1, noise=0.02, **phase_ms):
    slowness = np.random.default_rng(seed).normal(1, noise, len(STEPS)) * pace
    phase_s = {name: slowness * ms / 1e3 for name, ms in phase_ms.items()}
    phases = {(name, None): float(each.mean()) for name, each in phase_s.items()}
    return side(sum(phase_s.values()), phases=phases)


USUAL = {"data": 10, "forward": 30, "backward": 50, "optimizer": 10}
MODEL = {"data": 2, "forward": 33, "backward": 61, "optimizer": 4}
OTHER_BURSTS, SORTED = np.roll(BURSTS, 40), 0.5 + STEPS % 100 / 100
SCRIPTS = {
    "sorted batches": (USUAL | {"pace": SORTED}, USUAL | {"pace": 1.3 * SORTED}, "FAILED. The"),
    "ever slower": (USUAL, USUAL | {"pace": 1 + STEPS / 300}, "FAILED. The"),
    "a slower model": (
        MODEL | {"pace": BURSTS},
        MODEL | {"pace": OTHER_BURSTS, "forward": 49, "backward": 91},
        "FAILED. The",
    ),
    "mixed precision": (
        USUAL | {"pace": BURSTS},
        USUAL | {"pace": OTHER_BURSTS, "data": 6, "forward": 18, "backward": 30, "optimizer": 18},
        "Passed. No",
    ),
    "a wait that moved": (
        USUAL | {"pace": BURSTS},
        {"pace": OTHER_BURSTS, "data": 2, "forward": 6, "backward": 10, "optimizer": 82},
        "Passed. No",
    ),
    "a cost that a faster machine hides": (
        USUAL | {"pace": 1.3 * BURSTS},
        USUAL | {"pace": OTHER_BURSTS, "other": 25},
        "FAILED. One phase",
    ),
    "one phase, and a slower machine": (
        {"pace": BURSTS, "forward": 96, "data": 4},
        {"pace": 1.2 * OTHER_BURSTS, "forward": 96, "data": 4},
        "Passed. The mean",
    ),
    "one phase, slower from halfway": (
        {"forward": 96, "data": 4},
        {"forward": 96 + 40 * (STEPS >= 300), "data": 4},
        "FAILED. The",
    ),
}


@pytest.mark.parametrize(("before", "after", "line"), SCRIPTS.values(), ids=SCRIPTS)
def test_what_the_script_does_is_not_taken_for_the_machine(before, after, line):
    found = compare(phased(0, **before), phased(1, **after), 0.05)
    assert found.gate.failed == ("FAILED" in line) and line in as_text(found, None, 5)


def test_steps_that_differ_by_chance_excuse_nothing():
    pairs = [(phased(x, 1, 0.1, **USUAL), phased(x + 50, 1.1, 0.1, **USUAL)) for x in range(50)]
    assert sum(compare(*pair, 0.05).gate.failed for pair in pairs) >= 48


def test_a_busy_host_does_not_excuse_slower_kernels():
    before, after = phased(0, BURSTS, **USUAL), phased(1, 1.4 * OTHER_BURSTS, **USUAL)
    for kernel_s, fails in ((0.09, False), (0.13, True)):
        before.tables["kernels"] = {("gemm", None): 0.09}
        after.tables["kernels"] = {("gemm", None): kernel_s}
        found = compare(before, after, 0.05)
        assert found.gate.failed == fails and (fails or "pace swung by 62%" in found.notes[-1])


def test_a_stall_of_the_input_is_no_swing_of_the_machine(clock, recorded, cli):
    def record(slowness, stall_at):
        parts = Parts(clock, lambda *_: clock.tick(10 * slowness))
        with recorded(sample_rate=0) as profiler:
            for x in stepwatch.iterate(stalling(stall_at)):
                parts.train_on(x)
        return profiler.out

    def stalling(at):
        for step in range(200):
            clock.tick(20 * (at <= step < at + 30))
            yield torch.ones(2, 4)

    cli("compare", record(1, 50), record(1.25, 120), "--fail-above", "5%", exit_code=1)


def test_a_busy_machine_does_not_shift_the_blame_to_the_largest_function():
    before = side(NOISE[0], functions={("model", "a.py"): 1.0})
    after = side(1.25 * BUSY * NOISE[1], functions={("model", "a.py"): 1.3, ("log", "a.py"): 0.29})
    assert "The largest part is log (a.py)" in compare(before, after, 0.1).verdict


@pytest.fixture
def exact(clock, recorded):
    def record(steps=60, size=2, extra_ms=0):
        parts = Parts(clock)
        with recorded(sample_rate=0) as profiler:
            for x in parts.loader(steps, size):
                with stepwatch.span(HOSTILE):
                    parts.tick(1 + extra_ms)
                parts.train_on(x)
        return profiler.out

    return record


def test_runs(cli, exact):
    before, after = exact(), exact(80, 4, extra_ms=4.5)
    found = json.loads(cli("compare", before, after, "--json", "--fail-above", "5%", exit_code=1))
    assert found["step"] == pytest.approx(
        {"before_s": 0.018, "after_s": 0.0225}
        | dict.fromkeys(("change_share", "low_share", "high_share"), 0.25)
    )
    phase = found["phases"][0]
    assert (phase["name"], phase["change_s"]) == ("forward", pytest.approx(0.0045))
    assert found["settings"] == [{"name": "samples a step", "before": "2", "after": "4"}]
    assert "not the same work" in found["notes"][0] and found["gate"]["failed"]
    text = cli("compare", before, after, "--fail-above", "30")
    assert "25.0% slower" in text and "Passed" in text and max(map(len, text.splitlines())) <= 80
    assert "No change beyond the noise" in cli("compare", before, before, "--fail-above", "0%")


def test_a_real_regression_is_named_by_its_function(cli, recorded):
    def log_everything():
        time.sleep(0.02)

    def record(work):
        with recorded() as profiler:
            for _ in stepwatch.iterate(range(60)):
                time.sleep(0.01)
                work()
                stepwatch.step()
        return profiler.out

    text = cli("compare", record(int), record(log_everything), "--fail-above", "10%", exit_code=1)
    assert "part is log_everything (test_compare.py)" in " ".join(text.split())


def saved_trace(path, gemm_us, steps=4):
    trace = Builder()
    for step in range(steps):
        at = step * (100 + gemm_us)
        trace.step(step, at, at + 100 + gemm_us)
        trace.operator("aten::mm", at + 10, at + 30)
        trace.kernel(at + 20, at + 50, at + 50 + gemm_us)
    trace.step(steps, at + 100 + gemm_us, at + 110 + gemm_us)  # as when the loop ends
    return trace.save(path)


def test_traces(cli, tmp_path):
    before, after = saved_trace(tmp_path / "a.json", 400), saved_trace(tmp_path / "b.json", 900, 6)
    found = json.loads(cli("compare", before, after, "--json"))
    assert found["step"]["change_share"] == pytest.approx(1) and "part is gemm" in found["verdict"]
    for table, name in (("kernels", "gemm"), ("operators", "aten::mm")):
        assert (found[table][0]["name"], found[table][0]["change_s"]) == (
            name,
            pytest.approx(500e-6),
        )


@given(
    st.lists(st.sampled_from([*"`|\\*_[]()<>#!~&\n\x1b ", HOSTILE, "@user", "www.a.io", "a"])).map(
        "".join
    )
)
def test_names_stay_text(name):
    before, after = (
        side([1, 1], functions={(name, "a.py"): 1}),
        side([2, 2], functions={(name, "a.py"): 2}),
    )
    before.settings, before.path, before.notes = {"command": name}, name, [f"{name} is odd."]
    comparison = compare(before, after, None)
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(as_markdown(comparison, 5))
    inline = [each for token in tokens for each in token.children or ()]
    assert {each.type for each in inline} <= {"text", "code_inline", "strong_open", "strong_close"}
    assert not any(x.type == "text" and ("@" in x.content or "www." in x.content) for x in inline)
    assert sum(each.type == "td_open" for each in tokens) == 5 + 4 + 3
    assert any(each.content == "+1.00 s" for each in inline)
    assert "\x1b" not in as_text(comparison, None, 5)


def test_bad_input(cli, exact, recorded, tmp_path):
    with recorded() as empty:
        pass
    run, one_step = exact(), saved_trace(tmp_path / "a.json", 400, steps=1)
    for arguments, message in [
        ((run, one_step), "is a run and"),
        ((run, "nowhere"), "nowhere does not exist"),
        ((run, empty.out, "--fail-above", "5%"), "has no steps to compare"),
        ((one_step, one_step, "--fail-above", "5%"), "its noise is unknown"),
        ((run, run, "--json", "--markdown"), "Give one"),
        *(((run, run, "--fail-above", x), "such as 5%") for x in ("0.05", "-5%", "nan%", "much")),
    ]:
        assert message in cli("compare", *arguments, exit_code=2)
