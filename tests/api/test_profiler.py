"""`stepwatch.profile()` from inside a process."""

import copy
import gc
import io
import os
import pickle
import sys

import psutil
import pytest
import safetensors.torch
import torch
import torch._dynamo
import torch.distributed.checkpoint
from harness import notes_of, wait_until
from loop_parts import Parts

import stepwatch
from stepwatch.record.steps.segmenter import Segmenter


def snapshot():
    owners = [
        torch,
        torch.autograd,
        torch.serialization,
        torch.nn.Module,
        torch.optim.Optimizer,
        torch.amp.GradScaler,
        torch.utils.data.DataLoader,
        torch.utils.data.dataloader._BaseDataLoaderIter,
        torch._dynamo.callback_handler,
        torch.distributed.checkpoint,
        torch.distributed.checkpoint.state_dict_saver,
        safetensors.torch,
        os,
        sys.modules["_signal"],
        torch.utils.data.dataloader._MultiProcessingDataLoaderIter,
    ]
    optimizers = sys.modules["torch.optim.optimizer"]
    with open("/proc/self/status") as status:
        caught_signals = [line for line in status if line.startswith("SigCgt")]
    return [
        *({name: id(value) for name, value in vars(owner).items()} for owner in owners),
        dict(optimizers._global_optimizer_pre_hooks),
        dict(optimizers._global_optimizer_post_hooks),
        dict(os.environ),
        list(gc.callbacks),
        list(sys.meta_path),
        caught_signals,
    ]


@pytest.mark.parametrize("fails", [False, True])
def test_every_patch_is_undone(clock, recorded, fails):
    parts = Parts(clock)
    with recorded():
        parts.train_on(torch.ones(2, 4))
    before, threads = snapshot(), psutil.Process().num_threads()
    try:
        with recorded() as profiler:
            assert snapshot() != before
            parts.train_on(torch.ones(2, 4))
            assert not fails
    except AssertionError:
        assert fails
    assert snapshot() == before
    wait_until(lambda: psutil.Process().num_threads() <= threads)
    parts.train_on(torch.ones(2, 4))
    assert profiler.report().steps.count == 1
    assert profiler.report().status == ("failed" if fails else "complete")


def test_a_patch_laid_over_ours_survives(recorded):
    original = torch.nn.Module.train
    try:
        with recorded():
            ours = torch.nn.Module.train
            theirs = torch.nn.Module.train = lambda self, mode=True: ours(self, mode)
        assert torch.nn.Module.train is theirs
        assert not torch.nn.ReLU().eval().training
    finally:
        torch.nn.Module.train = original


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_a_model_and_its_optimizer_hold_nothing_of_ours(recorded):
    with recorded():
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(4)).backward()
        optimizer.step()
        saved = io.BytesIO()
        torch.save(copy.deepcopy((model, optimizer)), saved)
        assert pickle.loads(pickle.dumps(torch.save)) is torch.save
        assert torch.jit.script(model).eval()(torch.ones(4)) == model(torch.ones(4))
    assert b"stepwatch" not in saved.getvalue()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_running_profiler_marks_steps_and_stops_nothing(recorded, clone):
    with recorded() as profiler:
        copied = clone(profiler)
        copied.step()
        with pytest.raises(ValueError, match="not running"):
            copied.stop()
        profiler.step()
    assert copied.report() == profiler.report() == stepwatch.load(profiler.out).report()
    assert copied.report().steps.count == 2


def test_misuse_raises_at_the_call(tmp_path):
    profiler = stepwatch.profile(tmp_path / "run", quiet=True)
    with pytest.raises(ValueError, match="start"):
        profiler.stop()
    with pytest.raises(ValueError, match="nothing was recorded"):
        profiler.report()
    with profiler, pytest.raises(ValueError, match="already started"):
        profiler.start()
    with pytest.raises(ValueError, match="already holds a run"):
        profiler.start()
    with pytest.raises(TypeError, match="outt"):
        stepwatch.profile(outt="x")
    with pytest.raises(ValueError, match="not a stepwatch run"):
        (tmp_path / "empty").mkdir()
        stepwatch.load(tmp_path / "empty")


def test_an_unrelated_exception_being_handled_is_no_failure(tmp_path):
    profiler = stepwatch.profile(tmp_path, quiet=True)
    try:
        raise KeyError
    except KeyError:
        profiler.start().stop()
    assert profiler.report().status == "complete"


def test_each_start_gets_a_new_default_folder_and_prints_its_report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    profiler = stepwatch.profile()
    for steps in (2, 3):
        with profiler:
            for _ in range(steps):
                profiler.step()
        printed = capsys.readouterr()
        assert (printed.out, printed.err) == ("", f"{profiler.report()}\n")
        assert f"{steps} steps" in printed.err
    assert len(os.listdir("stepwatch-runs")) == 2


def test_a_report_from_inside_the_block_is_up_to_date(recorded):
    with recorded() as profiler:
        for _ in range(3):
            with stepwatch.span("a"):
                profiler.step()
        report = profiler.report()
    assert (report.status, report.steps.count, report.spans[0].calls) == ("running", 3, 3)


def test_no_step_of_a_tight_loop_is_dropped(recorded):
    with recorded() as profiler:
        for _ in range(300_000):
            profiler.step()
    assert profiler.report().steps.count == 300_000


def test_a_fault_of_ours_warns_once_and_training_goes_on(clock, recorded, monkeypatch, capsys):
    monkeypatch.setattr(Segmenter, "_begin_backward", lambda *_: 1 / 0)
    parts = Parts(clock)
    with recorded() as profiler:
        for x in parts.loader(5):
            parts.train_on(x)
            profiler.report()
    assert capsys.readouterr().err.count("warning") == 1
    assert "ZeroDivisionError" in notes_of(profiler.report())


def test_in_a_notebook(workspace):
    cells = """
    from IPython.core.interactiveshell import InteractiveShell
    shell = InteractiveShell.instance()
    for cell in [
        "import stepwatch; profiler = stepwatch.profile('out', quiet=True).start()",
        "import torch; model = torch.nn.Linear(4, 1); sgd = torch.optim.SGD(model.parameters())",
        "1 / 0",
        "for x in torch.utils.data.DataLoader(torch.ones(5, 4)): model(x).backward(); sgd.step()",
        "profiler.stop()",
        "profiler.report()",
    ]:
        shell.run_cell(cell)
    """
    done = workspace.python(workspace.write(cells), IPYTHONDIR=str(workspace.folder))
    assert "5 steps, 5 updates" in done.stdout
    assert workspace.report().status == "complete"
