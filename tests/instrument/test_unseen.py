"""The script's objects are measured without running their code, and our wrappers don't show."""

import copy
import functools
import inspect
import pickle
import sys

import numpy as np
import pytest
import torch
from harness import TINY_MODEL, notes_on_the_script

import stepwatch
from stepwatch.record.native import _core, twin
from stepwatch.record.native.events import Event
from stepwatch.record.threads import ThreadEvent, start_thread
from stepwatch.system.stderr import write_stderr

asked = []


class Watchful:
    def __getattribute__(self, name):
        asked.append(name)
        return object.__getattribute__(self, name)


class Stated(Watchful):
    def __init__(self):
        self.shape = (3, 2)


class Computed(Watchful):
    shape = data = __dict__ = property(lambda self: asked.append("property"))


class Array(np.ndarray):
    shape = property(lambda self: asked.append("shape"))


class Subclass(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        asked.append(function)
        return super().__torch_function__(function, types, args, kwargs)


class Mode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        asked.append(function)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("make", "samples"),
    [
        (Stated, 3),
        (Computed, 0),
        (lambda: np.ones((3, 2)).view(Array), 3),
        (lambda: torch.ones(3, 2), 3),
        (lambda: {"x": [torch.ones(3, 2).as_subclass(Subclass)]}, 3),
    ],
)
def test_a_batch_is_measured_without_being_asked(recorded, clock, make, samples):
    batches = [make() for _ in range(10)]
    with recorded() as profiler, Mode():
        asked.clear()
        for _ in stepwatch.iterate(batches):
            clock.tick(1000), stepwatch.step()
        assert not asked
    assert (profiler.report().steps.samples_per_s or 0) == pytest.approx(samples)


def test_an_optimizers_settings_are_read_without_asking_its_parameters(recorded):
    def calls():
        parameter = torch.ones(5).as_subclass(Subclass).requires_grad_()
        asked.clear()
        torch.optim.SGD([parameter], lr=0.1)
        return list(asked)

    alone = calls()
    with recorded():
        assert calls() == alone


def fitness(seed=2):
    return seed * seed


@pytest.mark.parametrize("core", [_core, twin], ids=["c", "python"])
def test_a_wrapped_closure_passes_for_the_closure(core):
    wrapped = core.Probe(fitness, Event.CLOSURE)
    assert pickle.loads(pickle.dumps(wrapped)) is copy.deepcopy(wrapped) is fitness
    assert wrapped == fitness and fitness in {wrapped} and repr(wrapped) == repr(fitness)
    assert inspect.isfunction(wrapped) and inspect.signature(wrapped) == inspect.signature(fitness)
    copied = copy.deepcopy(core.Probe(functools.partial(fitness, 3), Event.CLOSURE))
    assert (type(copied), copied()) == (functools.partial, 9)


def test_torch_save_stays_itself(recorded):
    alone = torch.save
    with recorded():
        assert torch.save is torch.serialization.save is alone


def test_what_a_handler_raises_in_a_hook_at_a_finalizer_reaches_the_script(recorded, monkeypatch):
    """The device timer's hook is Python code, and is called when an iterator is dropped."""

    def time_out(*_):
        raise TimeoutError

    monkeypatch.setattr(sys, "unraisablehook", pytest.fail)
    with recorded():
        iterator = iter(torch.utils.data.DataLoader([1]))
        _core.set_hook("on_edge", time_out), _core.watch_edges(1 << Event.DROPPED)
        with pytest.raises(TimeoutError):
            del iterator
            for _ in range(10):
                fitness()


def test_our_threads_call_no_stderr_of_the_scripts(monkeypatch, capfd):
    class Window:
        write = flush = staticmethod(asked.append)

    asked.clear(), monkeypatch.setattr(sys, "stderr", Window())
    done = ThreadEvent()
    assert start_thread(lambda: (write_stderr("said"), done.set()), "a test") and done.wait(60)
    assert (asked, capfd.readouterr().err) == ([], "said")


def test_a_run_under_gevent_is_recorded_as_any_other(workspace):
    patch = "from gevent import monkey; monkey.patch_all()"
    loop = """
    def slow():
        until = time.monotonic() + 0.02
        while time.monotonic() < until:
            pass
    for x in batches(60):
        slow(), train_on(x), time.sleep(0.001)
    """
    done = workspace.run(workspace.write(patch, TINY_MODEL, loop))
    report = workspace.report()
    assert "warning" not in done.stderr and notes_on_the_script(report) == []
    assert report.steps.count == 60
    assert report.findings[0].where.function == "slow"


def test_brief_workers_and_pools_leave_few_files(workspace):
    script = """
    import io, multiprocessing
    for x in batches(8, num_workers=4):
        train_on(x)
    def save(_):
        torch.save(x, io.BytesIO())
        return len(os.listdir("/proc/self/task"))
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print(*set(pool.map(save, range(4))))
    """
    assert workspace.run(workspace.write(TINY_MODEL, script)).stdout == "1\n", "threads"
    assert len(list(workspace.out.glob("*.frames"))) == 2, "the loop's, and one worker's"


def test_one_slow_sample_is_named_whichever_worker_has_it(workspace):
    script = """
    def read_huge_file():
        time.sleep(3)
    class Uneven(torch.utils.data.Dataset):
        def __len__(self):
            return 40
        def __getitem__(self, index):
            read_huge_file() if index == 13 else time.sleep(0.005)
            return torch.ones(4)
    for x in torch.utils.data.DataLoader(Uneven(), num_workers=2):
        train_on(x)
    """
    workspace.run(workspace.write(TINY_MODEL, script))
    shares = {x.function: x.share for x in workspace.report().worker_functions}
    assert shares["read_huge_file"] > 0.7


def test_workers_that_are_busy_are_all_recorded(workspace):
    script = """
    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 30
        def __getitem__(self, index):
            time.sleep(0.05)
            return torch.ones(4)
    def begin(worker):
        time.sleep(0.5)
    for epoch in range(3):
        for x in torch.utils.data.DataLoader(Slow(), num_workers=3, worker_init_fn=begin):
            train_on(x)
    """
    workspace.run(workspace.write(TINY_MODEL, script))
    assert len(list(workspace.out.glob("*.frames"))) == 1 + 3 * 3
    (finding,) = [x for x in workspace.report().findings if x.kind == "loader_startup"]
    assert finding.where.function == "begin"
