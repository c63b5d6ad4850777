"""Schedules, and every change of action against the real Kineto."""

import copy
import itertools
import pickle
import warnings

import pytest
import torch
from harness import notes_of
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import ProfilerAction
from window_parts import Trainer, calls, is_kineto_off, names_in, plan

import stepwatch
from stepwatch import Action
from stepwatch.capture.schedule import TRANSITIONS

SMALL = st.integers(0, 5)
ARGUMENTS = st.fixed_dictionaries(
    {"wait": SMALL, "warmup": SMALL, "active": st.integers(1, 5)},
    optional={"repeat": SMALL, "skip_first": SMALL}
    | ({"skip_first_wait": st.integers(-1, 2)} if torch.__version__ >= "2.6" else {}),
)


@settings(max_examples=500)
@given(ARGUMENTS)
def test_actions_are_those_of_torchs_schedule(arguments):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        ours = pickle.loads(pickle.dumps(stepwatch.schedule(**arguments)))
        assert len(warned) == (arguments["warmup"] == 0)
        theirs = torch.profiler.schedule(**arguments)
    names = [theirs(step).name for step in range(120)]
    assert [ours(step).name for step in range(120)] == names
    assert all(ours(step) == theirs(step) == ours(step) for step in range(20))
    for step in range(100):
        busy = next((at for at in range(step, 120) if names[at] != "NONE"), None)
        assert ours.next_busy(step) == busy


@pytest.mark.parametrize(
    "wrong", [{"wait": -1}, {"warmup": 1.5}, {"active": 0}, {"repeat": "2"}, {"skip_first": None}]
)
def test_bad_arguments_are_named(wrong):
    with pytest.raises(ValueError, match=f"{next(iter(wrong))} can't be"):
        plan(**wrong)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"record_shape": True}, TypeError, "record_shape"),
        ({"schedule": "wait=1"}, ValueError, "schedule can't be"),
        ({"schedule": lambda step: 2}, ValueError, "can't return 2"),
        *(
            ({"schedule": lambda step, action=action: action}, ValueError, action.name)
            for action in ProfilerAction
            if action.name not in stepwatch.Action.__members__
        ),
        ({"on_trace_ready": "logs/"}, ValueError, "on_trace_ready can't be"),
        ({"activities": ["gpu"]}, ValueError, "activities can't be"),
        ({"keep_windows": 0}, ValueError, "keep_windows can't be"),
        ({"peak_flops": float("nan")}, ValueError, "peak_flops can't be"),
    ],
)
def test_bad_options_raise_at_the_call(options, error, text):
    with pytest.raises(error, match=text):
        stepwatch.profile(**options)


def test_the_table_has_every_pair():
    assert set(TRANSITIONS) == set(itertools.product(Action, [*Action, None]))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("then", [*Action.__members__, None])
@pytest.mark.parametrize("first", Action.__members__)
@pytest.mark.slow
def test_each_pair_of_actions_saves_what_torch_would(recorded, capfd, first, then):
    def run(profiler):
        torch.ones(2).sin()
        if then:
            profiler.step()
            torch.ones(2).cos()

    def saver(into):
        return lambda window: into.append(
            {"aten::sin", "aten::cos"} & set(calls(window.key_averages()))
        )

    ours, theirs = [], []
    with recorded(
        schedule=lambda step: Action[then if step else first], on_trace_ready=saver(ours)
    ) as profiler:
        run(profiler)
    assert is_kineto_off()
    is_wrong = (first, then) in (("WARMUP", "NONE"), ("RECORD", "NONE"), ("RECORD", "WARMUP"))
    assert ("warning: the schedule" in capfd.readouterr().err) == is_wrong
    if (first, then) == ("RECORD", "WARMUP"):  # torch forgets to prepare again, and crashes later
        assert ours == []
        return

    def save_and_clear(window):
        saver(theirs)(window)
        window.events().clear()  # which torch 2.4 would add to the next window's

    with torch.profiler.profile(
        schedule=lambda step: ProfilerAction[then if step else first], on_trace_ready=save_and_clear
    ) as reference:
        run(reference)
    assert ours == theirs


@pytest.mark.process
def test_a_window_can_follow_one_that_was_dropped(recorded):
    actions, windows = ["RECORD", "WARMUP", "RECORD_AND_SAVE", "NONE"], []
    asked = []

    def schedule(step):
        asked.append(step)
        return ProfilerAction[actions[step]]

    with recorded(schedule=schedule, on_trace_ready=windows.append) as profiler:
        for _ in range(3):
            torch.ones(2).sin()
            profiler.step()
    assert ([each.steps for each in windows], asked) == ([[2]], [0, 1, 2, 3])


@pytest.mark.filterwarnings("ignore:With no warmup")
@pytest.mark.parametrize("steps", [6, 7])
@pytest.mark.process
def test_without_waits_it_saves_every_two_steps_and_the_rest_at_the_end(recorded, steps):
    windows = []
    with recorded(schedule=plan(warmup=0, repeat=0), on_trace_ready=windows.append) as profiler:
        for step in range(steps):
            assert profiler.step_num == step
            torch.ones(2).sin()
            profiler.step()
    assert [each.steps for each in windows] == [[0, 1], [2, 3], [4, 5], [6]][: (steps + 1) // 2]
    for window in windows:
        marks = [name for name in names_in(window.path) if name.startswith("ProfilerStep")]
        assert marks == [f"ProfilerStep#{step}" for step in window.steps]
    assert calls(profiler.key_averages())["aten::sin"] == profiler.step_num == steps


@pytest.mark.parametrize("make", [stepwatch.schedule, torch.profiler.schedule])
@pytest.mark.process
def test_repeat_gives_that_many_windows_with_no_call_of_step(recorded, make):
    trainer, windows = Trainer(), []
    schedule = make(wait=2, warmup=1, active=2, repeat=5, skip_first=1)
    with recorded(schedule=schedule, on_trace_ready=windows.append) as profiler:
        trainer.fit(40)
    assert [each.steps for each in windows] == [[at, at + 1] for at in range(4, 29, 5)]
    assert calls(profiler.key_averages())["Optimizer.step#SGD.step"] == 10
    report = profiler.report()
    assert (report.windows.requested, report.windows.captured, report.steps.count) == (5, 5, 40)
    assert next(x.calls for x in report.operators if x.name == "aten::addmm") == 20


def test_a_schedule_that_outlasts_the_run_says_so(recorded):
    with recorded(schedule=plan(wait=50, repeat=2)) as profiler:
        Trainer().fit(10)
    report = profiler.report()
    assert (report.windows.requested, report.windows.captured) == (2, 0)
    assert "ended after 10 steps. The next was to warm up from step 50" in notes_of(report)
    assert profiler.key_averages() == []


@pytest.mark.process
def test_a_users_schedule_is_followed_even_between_updates(recorded):
    windows = []
    with recorded(schedule=plan(), on_trace_ready=windows.append) as profiler:
        Trainer().fit(16, accumulation=8)
    assert windows[0].steps == [1, 2]
    assert "held no optimizer update" in notes_of(profiler.report())


def test_a_schedule_that_raises_later_stops_only_the_windows(recorded, capfd):
    with recorded(schedule=lambda step: [Action.RECORD, Action.RECORD][step]) as profiler:
        Trainer().fit(10)
    assert is_kineto_off() and "IndexError" in capfd.readouterr().err
    assert profiler.report().steps.count == 10


@pytest.mark.process
def test_a_running_profiler_can_be_copied(recorded):
    with recorded(schedule=plan(), on_trace_ready=lambda window: None) as profiler:
        Trainer().fit(2)
        assert pickle.loads(pickle.dumps(profiler)).out == copy.deepcopy(profiler).out
