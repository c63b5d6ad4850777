"""Kineto has room for one profiler. These run in processes of their own, as a fault is a crash."""

import os
from types import SimpleNamespace

import pytest
import torch
from harness import TINY_MODEL, notes_of
from window_parts import Trainer, is_kineto_off, plan

import stepwatch
from stepwatch.capture.kineto import stays_attached

THEIRS = """
import stepwatch, threading
def train(count):
    for x in batches(count):
        train_on(x)
def own_profile():
    with torch.profiler.profile() as own:
        torch.ones(2).tanh()
    print([each.count for each in own.key_averages() if each.key == "aten::tanh"])
def ours():
    schedule = stepwatch.schedule(wait=0, warmup=2, active=3, repeat=3)
    return stepwatch.profile("out", schedule=schedule)
"""
CASES = {
    "theirs starts in our window": ("with ours():\n train(3); own_profile(); train(12)", 3),
    "theirs starts in our warm-up": ("with ours():\n train(1); own_profile(); train(14)", 2),
    "theirs was on before ours": (
        """
own = torch.profiler.profile()
own.start()
with ours():
    train(7); torch.ones(2).tanh(); own.stop(); train(8)
print([each.count for each in own.key_averages() if each.key == "aten::tanh"])
""",
        1,
    ),
    "theirs was warming up before ours": (
        """
own = torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=1, active=1))
own.start()
with ours():
    train(3); own.step(); torch.ones(2).tanh(); own.stop(); train(12)
print([each.count for each in own.key_averages() if each.key == "aten::tanh"])
""",
        3,
    ),
    "theirs is on another thread": (
        """
with ours():
    train(3)
    thread = threading.Thread(target=own_profile)
    thread.start(); thread.join()
    train(12)
""",
        2,
    ),
    "theirs stays on, on another thread": (
        """
started, may_end = threading.Event(), threading.Event()
def long_profile():
    with torch.profiler.profile() as own:
        torch.ones(2).tanh(); started.set(); may_end.wait()
    print([each.count for each in own.key_averages() if each.key == "aten::tanh"])
with ours():
    train(3)
    thread = threading.Thread(target=long_profile)
    thread.start(); started.wait()
    train(4); may_end.set(); thread.join(); train(8)
""",
        1,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_ours_steps_aside_for_the_scripts_own_profiler(workspace, case):
    script, captured = CASES[case]
    done = workspace.python(workspace.write(TINY_MODEL, THEIRS, script, "own_profile()"))
    assert (done.returncode, done.stdout) == (0, "[1]\n[1]\n"), done.stderr
    report = workspace.report()
    assert (report.windows.requested, report.windows.captured) == (3, captured)
    assert "its own profiler" in notes_of(report) and report.steps.count == 15


@pytest.mark.process
def test_windows_and_the_scripts_threads_do_not_race_for_the_environment(recorded, monkeypatch):
    variables, removed = type(os.environ), []
    names = variables.__iter__
    # As when another thread removes a name between its listing and its reading.
    monkeypatch.setattr(variables, "__iter__", lambda self: iter([*names(self), "JUST_REMOVED"]))
    with (
        recorded(schedule=stepwatch.schedule(wait=1, warmup=1, active=1, repeat=1)) as profiler,
        monkeypatch.context() as while_training,
    ):
        while_training.setattr(variables, "__delitem__", lambda self, name: removed.append(name))
        Trainer().fit(4)
    assert (profiler.report().windows.captured, removed) == (1, [])


def test_a_range_that_spans_two_windows(workspace):
    script = """
    with ours():
        train(3)
        with torch.profiler.record_function("epoch"), stepwatch.span("epoch"):
            train(5)
        train(7)
    """
    done = workspace.python(workspace.write(TINY_MODEL, THEIRS, script), MALLOC_PERTURB_="165")
    assert done.returncode == 0 and workspace.report().windows.captured == 3


@pytest.mark.process
def test_two_of_ours(recorded):
    with recorded(schedule=plan(active=5)) as outer, recorded(schedule=plan(wait=1)) as inner:
        Trainer().fit(8)
    assert (outer.report().windows.captured, inner.report().windows.captured) == (1, 0)
    assert "another stepwatch profiler" in notes_of(inner.report()) and is_kineto_off()


@pytest.mark.parametrize("options", ["", "profile_memory=True", "with_stack=True"])
def test_a_worker_that_is_forked_in_a_window_records_nothing(workspace, options):
    script = f"""
    import psutil, stepwatch
    class Growth(torch.utils.data.Dataset):
        def __len__(self):
            return 1
        def __getitem__(self, index):
            x, before = torch.ones(2), psutil.Process().memory_info().rss
            for _ in range(300_000):
                x.neg()
            return psutil.Process().memory_info().rss - before
    with stepwatch.profile("out", operators=True, {options}):
        print(int(*torch.utils.data.DataLoader(Growth(), num_workers=1)))
    """
    done = workspace.python(workspace.write(TINY_MODEL, script))
    assert int(done.stdout) < 15e6, done.stderr  # recording would take 60 MB


@pytest.mark.process
def test_operators_on_another_thread_are_named_as_not_covered(recorded):
    with recorded(operators=True) as profiler:
        Trainer().fit(2)
    assert "other threads are not covered" in notes_of(profiler.report())


@pytest.mark.process
def test_what_this_torch_lacks_is_a_note(recorded):
    if torch.cuda.is_available():
        pytest.skip("needs a machine with no GPU")
    cuda = torch.profiler.ProfilerActivity.CUDA
    for options, note, captured in (
        ({"activities": [cuda, "cpu"]}, "can't trace cuda", 1),
        ({"activities": [cuda]}, "supports none of the activities", 0),
        ({"emit_nvtx": True}, "emit_nvtx needs CUDA", 0),
    ):
        with recorded(schedule=plan(), **options) as profiler:
            Trainer().fit(4)
        report = profiler.report()
        assert note in notes_of(report) and report.windows.captured == captured


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_nvtx_gets_spans_under_their_own_names(recorded, monkeypatch):
    """The absent GPU is simulated: torch's legacy profiler takes the place of its NVTX one."""
    ranges = torch.autograd.profiler_legacy.profile()
    trainer = Trainer()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.autograd.profiler, "emit_nvtx", lambda record_shapes: ranges)
    with recorded(schedule=plan(), emit_nvtx=True) as profiler:
        for _ in range(4):
            with stepwatch.span("größe"):
                trainer.model(torch.ones(4))
            profiler.step()
    names = [each.name for each in ranges.function_events]
    assert (names.count("größe"), names.count("aten::linear")) == (2, 4)
    assert not (profiler.out / "windows").exists() and profiler.report().windows.captured == 1


@pytest.mark.parametrize(
    ("activity", "setting", "stays"),
    [("CUDA", None, True), ("CUDA", "1", False), ("CUDA", "0", False), ("CPU", None, False)],
)
def test_cuptis_staying_is_noted_unless_the_user_has_chosen(monkeypatch, activity, setting, stays):
    monkeypatch.setattr(os, "environ", {"TEARDOWN_CUPTI": setting} if setting else {})
    profile = SimpleNamespace(activities={getattr(torch.profiler.ProfilerActivity, activity)})
    assert stays_attached(profile) == stays
