"""What the page is drawn from."""

import itertools
import os
import pickle
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from loop_parts import Parts
from shown_loops import sweep
from simulated_ranks import write_job

import stepwatch
from stepwatch.analysis.run.step_timelines import StepTimelines, span_calls
from stepwatch.analysis.schema.parts import Where
from stepwatch.analysis.views.run import views_of
from stepwatch.analysis.views.stacks import Name, flame_of
from stepwatch.analysis.views.steps import steps_view
from stepwatch.loading.runs import open_run
from stepwatch.render.colours import PHASE_COLOURS
from stepwatch.render.page.source import source_at
from stepwatch.store.rows import PHASES

# Machado, Oliveira and Fernandes (2009), at full severity.
COLOUR_VISION = {
    "usual": np.eye(3),
    "protan": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deutan": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritan": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}
TO_XYZ = [[0.4339, 0.3762, 0.1899], [0.2126, 0.7152, 0.0722], [0.0177, 0.1095, 0.8728]]


@pytest.mark.parametrize("vision", COLOUR_VISION)
def test_phases_colours_stay_apart(vision):
    rgb = np.array([list(bytes.fromhex(PHASE_COLOURS[name][1:])) for name in PHASES]) / 255
    seen = np.clip(((rgb + 0.055) / 1.055) ** 2.4 @ np.transpose(COLOUR_VISION[vision]), 0, 1)
    x, y, z = np.cbrt(seen @ np.transpose(TO_XYZ)).T
    lab = np.column_stack([116 * y, 500 * (x - y), 200 * (y - z)])
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(lab, 2)) > 15


@pytest.mark.parametrize("phase", PHASES)
def test_a_phases_colour_shows_on_the_dark_page(phase):
    def brightness(colour):
        rgb = np.array(list(bytes.fromhex(colour[1:]))) / 255
        return ((rgb + 0.055) / 1.055) ** 2.4 @ TO_XYZ[1] + 0.05

    assert brightness(PHASE_COLOURS[phase]) / brightness("#14171b") > 2


def test_a_sweep_has_marks_in_its_chart_and_a_flame_graph_of_its_set_up(recorded):
    def prepare_data(*_):
        time.sleep(0.15)

    with recorded() as profiler:
        sweep(SimpleNamespace(tick=lambda ms: None), [20, 30, 20], prepare_data)
    opened = open_run([profiler.out])
    view = views_of(opened.run, opened.stages, opened.report())[""]
    assert [first for first, _ in view.tracks[0].steps.trainings] == [0, 20, 50]
    flames = {each.title: each.brief for each in view.flames}
    assert "prepare_data" in [name for name, *_ in flames["Set-up"].names]


@given(st.integers(1, 3000), st.integers(0, 99), st.sampled_from([1, 0.01]))
def test_every_level_keeps_the_total_and_each_groups_slowest(count, seed, share):
    phase_s = np.random.default_rng(seed).pareto(1.5, (count, len(PHASES))).astype(np.float32)
    total_s = np.einsum("ij->i", phase_s)
    for level in steps_view(phase_s, {}, lambda index: None, share).levels:
        groups = [total_s[at : at + level.size] for at in range(0, count, level.size)]
        mean_s = np.frombuffer(level.mean_s, "<f4").reshape(len(groups), -1).sum(axis=1)
        assert mean_s == pytest.approx([each.mean() for each in groups], rel=1e-4)
        assert level.size == 1 or list(total_s[level.slowest]) == [each.max() for each in groups]


@given(
    st.dictionaries(st.text("abc", max_size=4), st.floats(0.001, 10), min_size=1),
    st.integers(1, 30),
)
def test_a_flames_nodes_have_the_time_of_the_stacks_that_pass_them(times, most):
    stacks = {tuple(Name(x, "own") for x in path): seconds for path, seconds in times.items()}
    flame, path = flame_of(stacks, "", most), []
    for name, depth, seconds in zip(flame.name, flame.depth, flame.total_s, strict=True):
        path[depth:] = [flame.names[name][0]]
        passing = [x for key, x in times.items() if key.startswith("".join(path))]
        assert seconds == pytest.approx(sum(passing), rel=1e-5)
    assert len(flame.name) <= most


def loop_of(profiler):
    return open_run([profiler.out]).stages[""].ranks.loops[0]


def in_ms(pieces):
    return [(each.name, round((each.end_ns - each.start_ns) / 1e6, 3)) for each in pieces]


def test_the_first_and_slowest_steps_keep_their_order_and_spans(clock, recorded, tmp_path):
    parts, slow = Parts(clock), (500, 2000)
    with recorded() as profiler:
        for step, x in enumerate(parts.loader(2100)):
            with stepwatch.span("brief"), stepwatch.span("step"):
                parts.train_on(x)
            if step in slow:
                torch.save(
                    type("Slow", (), {"__reduce__": lambda _: parts.tick(50) or (int, ())})(),
                    tmp_path / "x",
                )
                parts.tick(1)
                parts.optimizer.zero_grad()
    each = loop_of(profiler)
    timelines, usual = (
        StepTimelines(each),
        [("data", 7), ("forward", 3), ("backward", 5), ("optimizer", 2)],
    )
    for step, expected, is_in_order in (
        (9, usual, True),
        *((step, [*usual, ("checkpoint", 50), ("other", 1)], True) for step in slow),
    ):
        pieces, found_in_order = timelines.phases_of(step)
        assert (in_ms(pieces), found_in_order) == (expected, is_in_order)
    (calls,) = span_calls(each.process).values()
    steps = set(np.searchsorted(each.loop.step_start_ns, [x.start_ns for x in calls]) - 1)
    assert {*range(1024), 2000} <= steps and len(steps) < 1080
    others = [timelines.phases_of(step) for step in range(1030, 1999)]
    assert [in_ms(pieces) for pieces, _ in others if in_ms(pieces) != usual] == []
    assert sum(is_in_order for _, is_in_order in others) <= 16


def test_a_run_that_keeps_slowing_down_keeps_few_excerpts(clock, recorded):
    parts = Parts(clock)
    with recorded() as profiler:
        for step, x in enumerate(parts.loader(300)):
            parts.train_on(x)
            parts.tick(step / 1000)
            profiler.report() if step % 100 == 0 else stepwatch.instrument.session.write_now()
    assert len(loop_of(profiler).process.excerpts) < 45


SCRIPT = """
import os

def load(path):
    api_key = "abc"
    return sorted(path, key=len)
"""


def test_source_is_shown_only_where_the_function_still_is(tmp_path):
    (script := tmp_path / "a.py").write_text(SCRIPT)
    written_at = script.stat().st_mtime
    source = source_at(Where("load", str(script), 6), written_at + 1)
    assert source.lines[-2:] == [
        (5, '    api_key = "***"'),
        (6, "    return sorted(path, key=len)"),
    ]
    assert not source.may_have_changed
    assert source_at(Where("load", str(script), 6), written_at - 1).may_have_changed
    os.mkfifo(tmp_path / "pipe.py")
    (tmp_path / "id_rsa").write_text("x = 1")
    for function, name, line in [
        *(("load", "a.py", 2), ("save", "a.py", 6), ("<module>", "a.py", 99)),
        *(("<module>", name, 1) for name in ("pipe.py", "id_rsa", "gone.py", "\0.py")),
    ]:
        assert source_at(Where(function, str(tmp_path / name), line), 0) is None


def test_the_page_of_many_ranks_is_small(tmp_path):
    write_job(tmp_path, 40, 5000, lambda rank, work_ms: None)
    assert len(stepwatch.load(tmp_path).report().to_html()) < 2_000_000


def test_a_report_still_pickles(exact_run):
    report = stepwatch.load(exact_run).report()
    copy = pickle.loads(pickle.dumps(report))
    assert copy == report and report.verdict.replace("'", "&#39;") in copy.to_html()


def test_a_page_is_never_written_over_a_recording(cli, exact_run, tmp_path):
    from trace_builder import small_gpu_trace

    trace = small_gpu_trace().save(tmp_path / "t.json")
    before = trace.read_bytes()
    assert "would be lost" in cli("report", trace, "--html", trace, exit_code=2)
    assert "would be lost" in cli(
        "report", exact_run, "--html", exact_run / "stepwatch.json", exit_code=2
    )
    assert "is a folder" in cli("report", trace, "--html", ".", exit_code=2)
    assert "can't write" in cli("report", trace, "--html", "t.json/page.html", exit_code=2)
    assert trace.read_bytes() == before
    assert cli("report", trace, "--html", "-").startswith("<!doctype html>")
