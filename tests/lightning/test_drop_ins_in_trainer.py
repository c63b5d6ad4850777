"""Every profiler under a real Trainer, and against Lightning's own."""

import copy
import gc
import io
import pickle
import re
import time
from collections import Counter

import pytest
import torch
from lightning.pytorch import profilers as theirs
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from lightning_parts import Net, files_in, like_lightning_2_6, loader, run_stage, trainer_with
from torch._dynamo.testing import CompileCounter
from window_parts import is_kineto_off, names_in

from stepwatch import lightning as ours
from stepwatch.lightning import PyTorchProfiler, SimpleProfiler

pytestmark = pytest.mark.slow

STAGES = {"fit": "training", "validate": "validation", "test": "test", "predict": "predict"}
KINDS = ["PassThrough", "Simple", "Advanced", "PyTorch", "Stepwatch"]
TRACE = "{}-x-[Strategy]SingleDeviceStrategy.{}_step.T.pt.trace.json"


def make(kind, folder, module=ours, **options):
    if kind == "Stepwatch":
        return module.StepwatchProfiler(folder, quiet=True)
    return getattr(module, f"{kind}Profiler")(folder, "x", **options)


def steps_in(path):
    return [int(x[13:]) for x in names_in(path) if x.startswith("ProfilerStep#")]


@pytest.mark.parametrize("batches", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_all_stages_with_fast_dev_run(tmp_path, kind, manual, batches):
    profiler = make(kind, folder := tmp_path / "out")
    trainer, model, expected = trainer_with(profiler, fast_dev_run=batches), Net(manual=manual), []
    for stage, step in STAGES.items():
        run_stage(trainer, stage, model)
        expected.append(f"{stage}-x.txt")
        if kind == "PyTorch":
            steps = [step, "validation"][batches < 5 :] if stage == "fit" else [step]
            expected += [TRACE.format(stage, each) for each in steps]
            label = f"[pl][profile][Strategy]SingleDeviceStrategy.{step}_step"
            recorded = [each for each in profiler.function_events if each.name == label]
            assert len(recorded) == (batches if batches < 5 else 3)
    if kind == "Stepwatch":
        assert [profiler.report(stage).steps.count for stage in STAGES] == [batches] * 4
    else:
        assert files_in(folder) == sorted(expected) * (kind != "PassThrough")
        assert all("Note" not in path.read_text() for path in folder.glob("*.txt"))
    assert is_kineto_off()


def layout_of(text):
    """Its lines, without their figures or their order."""
    return sorted(
        re.sub(r"[\d.e-]*\d[\d.e%-]*(us|ms|s)?\s*", "", x).strip() for x in text.splitlines()
    )


def both(tmp_path, kind, manual=False, batches=6, **options):
    for module in (ours, theirs):
        folder = tmp_path / module.__name__
        profiler = make(kind, folder, module, **options)
        trainer = trainer_with(profiler, callbacks=[EarlyStopping("val_loss")])
        run_stage(trainer, "fit", Net(manual=manual), batches)
        yield profiler, files_in(folder), (folder / "fit-x.txt").read_text()


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("extended", [False, True])
def test_simple_against_lightnings(tmp_path, manual, extended):
    mine, other = (
        ({x: len(each) for x, each in profiler.recorded_durations.items()}, files, layout_of(text))
        for profiler, files, text in both(tmp_path, "Simple", manual, extended=extended)
    )
    assert mine == other and mine[0]["run_training_batch"] == 6


@like_lightning_2_6
@pytest.mark.parametrize("manual", [False, True])
def test_advanced_against_lightnings(tmp_path, manual):
    mine, other = (
        (files, re.findall(r"^.*(?:Profiler Report|stats for|Ordered by|ncalls).*$", text, re.M))
        for _, files, text in both(tmp_path, "Advanced", manual, dump_stats=True)
    )
    assert mine == other and "fit-x-run_training_batch.prof" in mine[0]


@pytest.mark.parametrize("manual", [False, True])
def test_pytorch_against_lightnings(tmp_path, manual):
    def labels(profiler):
        return Counter(x.name for x in profiler.function_events if x.name.startswith("[pl]"))

    (mine, my_files, my_text), (other, files, text) = both(tmp_path / "a", "PyTorch", manual)
    assert my_files == files and len(files) == 3
    assert my_text.splitlines()[:5] == text.splitlines()[:5]
    assert len(my_text.splitlines()) == len(text.splitlines())
    # Lightning's has only the last window, and cuts steps in the middle of their batch.
    assert labels(mine).keys() >= labels(other).keys()

    (mine, *my_rest), (other, *rest) = both(
        tmp_path / "b", "PyTorch", manual, schedule=None, row_limit=-1
    )
    del (expected := labels(other))["[pl][profile][LightningModule]Net.configure_callbacks"]
    assert labels(mine) == expected and my_rest[0] == rest[0]


def test_the_simple_report_and_its_clock_cover_one_stage(tmp_path, monkeypatch):
    profiler, real = SimpleProfiler(tmp_path, "x"), time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: real() + 1000)
    for stage in ("fit", "test"):
        run_stage(trainer_with(profiler), stage, Net())
    fit, test = ((tmp_path / f"{stage}-x.txt").read_text() for stage in ("fit", "test"))
    assert float(re.search(r"Total\s+\|\s+-\s+\|\s+\d+\s+\|\s+(\S+)", fit)[1]) < 100
    assert "test_step" in test and "training_step" not in test
    assert len(profiler.recorded_durations["run_training_batch"]) == 6


def test_training_rows_outlast_a_validation(tmp_path):
    profiler = PyTorchProfiler(tmp_path, "x", row_limit=-1)
    run_stage(trainer_with(profiler, num_sanity_val_steps=2), "fit", Net())
    assert all(name in profiler.summary() for name in ("AddmmBackward0", "Optimizer.step#"))
    assert [steps_in(path) for path in tmp_path.glob("*.json")] == [[2, 3, 4]] * 2


def test_the_default_window_covers_whole_cycles_and_closures(tmp_path):
    model = Net()
    model.configure_optimizers = lambda: torch.optim.LBFGS(model.parameters(), max_iter=3)
    trainer_with(PyTorchProfiler(tmp_path), accumulate_grad_batches=8).fit(model, loader(30))
    (trace,) = tmp_path.glob("*.json")
    assert steps_in(trace) == list(range(8, 16)) and "Optimizer.step#LBFGS.step" in names_in(trace)


def test_short_epochs_do_not_make_it_record_everything(tmp_path):
    with pytest.warns(UserWarning, match="default schedule will be overridden"):
        trainer_with(PyTorchProfiler(tmp_path), max_epochs=10).fit(Net(), loader(4), loader(2))
    assert sorted(map(steps_in, tmp_path.glob("*.json"))) == [[0, 1], [2, 3, 4]]


@pytest.mark.parametrize(
    ("repeat", "first_steps"), [(5, [2, 5, 8, 11, 14]), (0, [11, 14, 17, 20, 23])]
)
def test_repeat_is_honoured_and_the_newest_are_kept(tmp_path, repeat, first_steps):
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=repeat)
    profiler = PyTorchProfiler(tmp_path, schedule=schedule, keep_windows=5)
    trainer_with(profiler, max_epochs=2).fit(Net(), loader(12))
    assert [steps_in(path)[0] for path in sorted(tmp_path.glob("*.json"))] == first_steps
    assert sum(x.name.startswith("ProfilerStep") for x in profiler.function_events) == 5


def test_a_handler_replaces_the_export(tmp_path):
    seen = []
    profiler = PyTorchProfiler(tmp_path, on_trace_ready=lambda x: seen.append(x.steps))
    run_stage(trainer_with(profiler), "fit", Net())
    assert seen == [[2, 3, 4]] * 2 and files_in(tmp_path) == []


def test_a_schedule_that_outlasts_the_run_is_explained(tmp_path):
    late = PyTorchProfiler(
        tmp_path, "x", schedule=torch.profiler.schedule(wait=50, warmup=1, active=1)
    )
    trainer_with(late).fit(Net(), loader(10))
    assert (
        "never began, since profiling ended after 10 steps" in (tmp_path / "fit-x.txt").read_text()
    )
    trainer_with(finished := PyTorchProfiler(tmp_path), max_epochs=0).fit(Net(), loader(10))
    assert "No step ran" in finished.summary()


@pytest.mark.parametrize("manual", [False, True])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_an_exception_leaves_a_report_and_a_profiler_that_works(tmp_path, kind, manual):
    def spend(part):
        if part == "optimizer" and next(updates) == 4:
            raise KeyError

    updates, profiler = iter(range(100)), make(kind, folder := tmp_path / "out")
    with pytest.raises(KeyError):
        trainer_with(profiler).fit(Net(spend, manual), loader(8))
    if kind == "Stepwatch":
        assert (profiler.report().status, profiler.report().steps.count) == (
            "failed",
            4,
        )
    else:
        assert "Profiler Report" in (folder / "fit-x.txt").read_text()
    assert is_kineto_off() and torch.nn.Module._call_impl.__code__.co_filename.endswith("module.py")
    trainer_with(profiler).fit(Net(manual=manual), loader(2))


@pytest.mark.parametrize("kind", KINDS)
def test_copies_before_during_and_after_a_fit(tmp_path, kind):
    def copies(trainer=None, model=None, *args):
        for twin in (copy.deepcopy(profiler), pickle.loads(packed := pickle.dumps(profiler))):
            assert type(twin) is type(profiler) and b"Linear" not in packed
        if model:
            copy.deepcopy(model)
            torch.save(model, saved := io.BytesIO())
            assert b"stepwatch" not in saved.getvalue()
        return twin

    options = {"PyTorch": {"schedule": torch.profiler.schedule(wait=0, warmup=1, active=3)}}
    profiler = make(kind, tmp_path / "out", **options.get(kind, {}))
    copies()
    trainer_with(profiler, callbacks=[LambdaCallback(on_train_batch_end=copies)]).fit(
        Net(), loader(4)
    )
    gc.collect()
    run_stage(trainer_with(copies()), "test", Net())
    assert kind == "PassThrough" or len(files_in(tmp_path / "out")) >= 2


def test_a_schedule_that_can_not_be_pickled_is_named(capfd):
    profiler = PyTorchProfiler(schedule=lambda step: torch.profiler.ProfilerAction.NONE)
    run_stage(trainer_with(copy.deepcopy(profiler)), "test", Net())
    assert "pickled" not in capfd.readouterr().err
    run_stage(trainer_with(pickle.loads(pickle.dumps(profiler))), "test", Net())
    assert "schedule could not be pickled" in capfd.readouterr().err


@pytest.mark.parametrize("kind", [*KINDS, None])
def test_compiled_code_stays_one_graph(tmp_path, recorded, kind):
    class Compiled(Net):
        def forward(self, x):
            return compiled(self.layer, x)

    def forward(layer, x):
        with profiler.profile("inside"):
            x = layer[0](x)
        return layer[1](x)

    torch._dynamo.reset()
    compiled = torch.compile(forward, backend=(counter := CompileCounter()), fullgraph=True)
    profiler = make(kind or "PassThrough", tmp_path / "out")
    if kind:
        trainer_with(profiler).fit(Compiled(), loader(8))
    else:
        with recorded():
            trainer_with().fit(Compiled(), loader(8))
    assert counter.frame_count == 1


@pytest.mark.parametrize("kind", KINDS)
def test_profile_decorates_in_any_state_and_in_compiled_code(tmp_path, kind):
    class Decorating(Net):
        def training_step(self, x, batch_idx):
            return profiler.profile("loss")(self.loss)(compiled(x))

    torch._dynamo.reset()
    profiler = make(kind, tmp_path / "out")
    doubled = profiler.profile("double")(lambda x: 2 * x)
    compiled = torch.compile(lambda x: doubled(x), backend="eager", fullgraph=True)
    trainer_with(profiler).fit(Decorating(), loader(8))
    assert kind in ("PassThrough", "Advanced") or "loss" in (
        " ".join(x.name for x in profiler.function_events)
        if kind == "PyTorch"
        else profiler.summary()
    )


def test_durations_that_the_script_has_cleared_are_not_left_out_again():
    profiler = SimpleProfiler()
    for batches in (4, 10):
        profiler.recorded_durations.clear()
        trainer_with(profiler).fit(Net(), loader(batches))
    assert re.search(r"run_training_batch\s+\|\s+\S+\s+\|\s+10\s", profiler.summary())


def test_a_long_validation_is_kept_out_of_a_training_window(tmp_path):
    profiler = PyTorchProfiler(tmp_path, "x")
    trainer_with(profiler, val_check_interval=3).fit(Net(), loader(6), loader(30))
    training = sorted(tmp_path.glob("*training_step*"))
    assert list(map(steps_in, training)) == [[2], [3, 4]]
    assert not any("validation_step" in name for path in training for name in names_in(path))
    assert "Note" not in profiler.summary()


def test_public_attributes_can_be_used_as_lightnings(tmp_path):
    profiler = PyTorchProfiler(tmp_path)
    noting = LambdaCallback(on_train_batch_end=lambda *_: profiler.profiler.add_metadata("a", "b"))
    trainer_with(profiler, callbacks=[noting]).fit(Net(), loader(8))
    assert profiler.function_events and profiler.profiler is None
    profiler.function_events = profiler.profiler = None
    assert profiler.function_events is None
    assert isinstance(trainer_with().profiler, ours.PassThroughProfiler)
    assert not isinstance(trainer_with().profiler, SimpleProfiler)
