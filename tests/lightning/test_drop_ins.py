"""The classes that stand in for Lightning's, with no Trainer."""

import copy
import cProfile
import logging
import pickle
import pstats
import sys
import threading
import time

import fsspec
import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import profilers as theirs
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning_parts import Net, files_in, like_lightning_2_6
from window_parts import is_kineto_off, names_in

from stepwatch import lightning as ours
from stepwatch.lightning import AdvancedProfiler, PyTorchProfiler, SimpleProfiler

REPORTING = [SimpleProfiler, AdvancedProfiler, PyTorchProfiler]
NAMES = st.text(
    st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from("_/\n"), max_size=20
)


@like_lightning_2_6
@given(
    st.dictionaries(NAMES, st.lists(st.floats(1e-7, 1e4), min_size=1, max_size=4), min_size=1),
    st.booleans(),
    st.sampled_from([None, "fit"]),
)
def test_the_simple_table_is_lightnings_to_the_letter(durations, extended, stage):
    def summary(module):
        profiler = module.SimpleProfiler(extended=extended)
        if stage:
            profiler.setup(stage)
        profiler.start_time, profiler.recorded_durations = 63.0, durations
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(time, "perf_counter", lambda: 64.0)
            return profiler.summary()

    assert summary(ours) == summary(theirs)
    assert SimpleProfiler().summary() == theirs.SimpleProfiler().summary()


@like_lightning_2_6
@given(st.none() | NAMES, st.none() | NAMES, st.sampled_from([None, 0, 3]))
def test_file_names_are_lightnings(filename, action, rank):
    def name(module):
        profiler = module.PassThroughProfiler(filename=filename)
        profiler.setup("test", rank)
        return profiler._prepare_filename(action, ".prof")

    assert name(ours) == name(theirs)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x.SimpleProfiler().stop("a"),
        lambda x: x.AdvancedProfiler().stop("a"),
        lambda x: [(p := x.SimpleProfiler()).start("a"), p.start("a")],
        lambda x: x.PyTorchProfiler(schedule=3),
        lambda x: x.PyTorchProfiler(schedule=lambda step: step),
        lambda x: x.PyTorchProfiler(sort_by_key="speed"),
        lambda x: x.PyTorchProfiler(table_kwargs={"row_limit": 1}),
        lambda x: x.PyTorchProfiler(table_kwargs={"colour": 1}),
    ],
)
def test_errors_are_lightnings(misuse):
    with pytest.raises(Exception) as expected:
        misuse(theirs)
    with pytest.raises(expected.type) as found:
        misuse(ours)
    assert sorted(str(found.value)) == sorted(str(expected.value))  # sets print in any order


def test_both_packages_take_them_for_their_own():
    for package in (pl, pytorch_lightning):
        assert isinstance(SimpleProfiler(), package.profilers.Profiler)
        assert not isinstance(SimpleProfiler(), package.profilers.SimpleProfiler)
        with pytest.raises(package.utilities.exceptions.MisconfigurationException):
            PyTorchProfiler(schedule=3)
    assert PyTorchProfiler.AVAILABLE_SORT_KEYS == theirs.PyTorchProfiler.AVAILABLE_SORT_KEYS
    assert PyTorchProfiler.STEP_FUNCTIONS == theirs.PyTorchProfiler.STEP_FUNCTIONS


def test_a_misspelt_option_is_named():
    with pytest.raises(TypeError, match=r"'record_shape'\. Did you mean 'record_shapes'"):
        PyTorchProfiler(record_shape=True)


def test_from_name():
    values = ["simple", True, "Advanced", "pytorch", "stepwatch", None]
    assert [type(ours.from_name(each)).__name__[:4] for each in values] == (
        ["Simp", "Simp", "Adva", "PyTo", "Step", "Pass"]
    )
    for wrong in ("xla", 1, False, ""):
        with pytest.raises(
            ValueError, match='"simple" or True, "advanced", "pytorch", "stepwatch"'
        ):
            ours.from_name(wrong)


def test_a_custom_profiler(caplog):
    class Listing(ours.Profiler):
        def __init__(self):
            super().__init__()
            self.seen = []

        def start(self, action_name):
            self.seen.append(action_name)

        def stop(self, action_name):
            self.seen.append("end")

        def summary(self):
            return " ".join(self.seen)

    profiler = Listing()
    assert list(profiler.profile_iterable("xy", "next")) == ["x", "y"]
    profiler.profile("decorated")(lambda: None)()
    logger = logging.getLogger("lightning.pytorch.profilers.profiler")
    logger.addHandler(caplog.handler)
    try:
        profiler.describe()
    finally:
        logger.removeHandler(caplog.handler)
    assert caplog.messages[0] == "next end " * 3 + "decorated end"


@pytest.mark.parametrize("kind", REPORTING)
@pytest.mark.parametrize("folder", ["deep/er", "memory://reports"])
def test_reports_are_appended_to_a_folder_or_url(kind, folder):
    profiler = kind(folder, kind.__name__)
    for _ in range(2):
        with profiler.profile('say "größe"'):
            torch.ones(2)
        profiler.describe()
    with fsspec.open(f"{folder}/{kind.__name__}.txt", "r", encoding="utf-8") as file:
        assert file.read().count('say "größe"') == 2
    assert is_kineto_off() and sys.getprofile() is None


@pytest.mark.parametrize("kind", REPORTING)
def test_a_bad_destination_is_found_at_the_start(kind):
    with pytest.raises(ValueError, match="can't write to"):
        kind(__file__ + "/reports", "report").setup("fit")


@pytest.mark.parametrize("kind", REPORTING)
def test_output_filename(kind, tmp_path):
    with pytest.warns(DeprecationWarning, match="output_filename") as warned:
        profiler = kind(output_filename=str(tmp_path / "old.log"))
    assert warned[0].filename == __file__ and profiler.output_fname == str(tmp_path / "old.log")
    profiler.setup("fit")
    with profiler.profile("a"):
        torch.ones(2)
    profiler.describe()
    assert files_in(tmp_path) == ["old.log"] and "FIT" in (tmp_path / "old.log").read_text()


def spin(seconds):
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        pass


def test_work_after_a_nested_action_counts_in_its_parent():
    def work():
        with profiler.profile("inner"):
            spin(0.01)
        spin(0.1)
        for _ in range(3_000_000):  # in a call that the nested action has interrupted
            pass

    profiler = AdvancedProfiler()
    with profiler.profile("outer"):
        start = time.perf_counter()
        work()
        elapsed = time.perf_counter() - start
    outer, inner = (profiler.profiled_actions[name] for name in ("outer", "inner"))
    assert isinstance(outer, cProfile.Profile)
    stats = pstats.Stats(outer)
    assert stats.get_stats_profile().func_profiles["spin"].cumtime >= 0.099
    assert stats.total_tt + pstats.Stats(inner).total_tt > 0.94 * elapsed


def test_advanced_steps_aside_for_another_profiler_and_another_thread():
    def elsewhere():
        with profiler.profile("b"):
            spin(0.001)

    profiler = AdvancedProfiler()
    with cProfile.Profile() as other:
        elsewhere()
    assert "spin" in pstats.Stats(other).get_stats_profile().func_profiles
    with profiler.profile("a"):
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()
    summary = profiler.summary()
    assert "(spin)" not in summary and "Some calls were left out" in summary


def test_any_action_gets_a_file_of_its_own(tmp_path):
    names = [
        "a/b",
        "a:b",
        "[Callback]" + "größe" * 80 + ".one",
        "[Callback]" + "größe" * 80 + ".two",
    ]
    profiler = AdvancedProfiler(tmp_path, dump_stats=True)
    for name in names:
        with profiler.profile(name):
            spin(0.001)
    profiler.describe()
    assert len([pstats.Stats(str(path)) for path in tmp_path.iterdir()]) == 4


def nested_actions(profiler):
    with profiler.profile("a"):
        x = torch.ones(4)
        with profiler.profile("b"):
            y = torch.zeros(4)
        with profiler.profile("c"):
            x + y


def test_function_events_are_lightnings_and_built_when_read(monkeypatch):
    def events(module):
        profiler, model = module.PyTorchProfiler(schedule=None, filename="x", dirpath="."), Net()
        nested_actions(profiler)
        with profiler.profile("d"), module.pytorch.RegisterRecordFunction(model):
            model(torch.ones(4))
        with monkeypatch.context() as patch:
            if module is ours:
                patch.setattr(torch.profiler.profile, "events", pytest.fail)
            profiler.describe()
        assert isinstance(profiler.function_events, torch.autograd.profiler_util.EventList)
        return [event.name for event in profiler.function_events]

    monkeypatch.setattr(ours, "pytorch", ours, raising=False)
    found = events(ours)
    assert found == events(theirs)
    assert "[pl][module]torch.nn.modules.linear.Linear: layer.0" in found


@pytest.mark.parametrize("option", ["record_functions", "profiled_functions"])
def test_record_functions(option):
    match = "renamed to `record_functions`" if option == "profiled_functions" else option
    with pytest.warns(DeprecationWarning, match=match):
        profiler = PyTorchProfiler(**{option: ["a", "c"]})
    nested_actions(profiler)
    inside = {name: [x.name for x in events] for name, events in profiler.profiled_actions.items()}
    assert inside.keys() == {"a", "c"} and inside["c"] == ["aten::add"]
    assert {"aten::ones", "aten::zeros", "aten::add"} <= set(inside["a"])
    assert {x.name for x in profiler.function_events if "::" not in x.name} == {"a", "c"}


def test_the_other_old_spellings(tmp_path):
    with pytest.warns(DeprecationWarning), pytest.raises(MisconfigurationException):
        PyTorchProfiler(record_functions=["a"], profiled_functions=["a"])
    for name, options in {
        "off": {"enabled": False},
        "on": {"use_cuda": True, "local_rank": 1},
    }.items():
        with pytest.warns(DeprecationWarning) as warned:
            profiler = PyTorchProfiler(tmp_path, name, **options)
        assert len(warned) == len(options)
        nested_actions(profiler)
        profiler.describe()
    assert files_in(tmp_path) == ["on-1.txt"] and profiler.local_rank == 1


def test_a_summary_on_the_way_splits_no_row():
    profiler = PyTorchProfiler()
    for calls in (1, 2):
        nested_actions(profiler)
        (row,) = [line for line in profiler.summary().splitlines() if "aten::add" in line]
        assert row.split()[-1] == str(calls)


def test_table_options_and_shapes():
    def summary(**options):
        nested_actions(profiler := PyTorchProfiler(**options))
        profiler.describe()
        return profiler.summary()

    assert len(summary(table_kwargs={"max_name_column_width": 8})) < len(summary())
    assert "[[4], [4], []]" in summary(record_shapes=True, group_by_input_shapes=True)
    assert "Self CPU Mem" in summary(profile_memory=True, sort_by_key="cpu_memory_usage")
    top = summary(table_kwargs={"top_level_events_only": True})
    assert "[pl][profile]a" in top and "aten::add" not in top


def test_steps_by_hand_follow_the_schedule_and_export_stacks(tmp_path):
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=1)
    profiler = PyTorchProfiler(tmp_path, "x", schedule=schedule, export_to_flame_graph=True)
    for _ in range(6):
        with profiler.profile("training_step"):
            torch.ones(3).sum()
    profiler.describe()
    assert files_in(tmp_path) == [
        "x-training_step.T.pt.trace.json",
        "x-training_step.stack",
        "x.txt",
    ]
    names = names_in(next(tmp_path.glob("*.json")))
    assert [x for x in names if x.startswith("ProfilerStep")] == [
        "ProfilerStep#2",
        "ProfilerStep#3",
    ]
    assert "test_drop_ins.py" in (tmp_path / "x-training_step.stack").read_text()


def test_one_that_was_never_described_gives_way_to_the_next():
    first, second = PyTorchProfiler(), PyTorchProfiler()
    first.start("a")
    for twin in (copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        assert twin.profiler is None and first.profiler is not None
    nested_actions(second)
    assert "aten::add" in second.summary() and is_kineto_off()


def test_the_off_switch(monkeypatch, tmp_path):
    monkeypatch.setenv("STEPWATCH_DISABLE", "1")
    for kind in REPORTING:
        (profiler := kind(tmp_path, "x")).setup("fit")
        with profiler.profile("a"):
            assert is_kineto_off() and sys.getprofile() is None
        profiler.describe()
    assert files_in(tmp_path) == []
