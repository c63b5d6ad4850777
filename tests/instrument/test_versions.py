"""On versions that we don't know, what can't be sure is switched off, and says so."""

import json

import pytest
import torch
from harness import AFTER_IMPORTS, BEFORE_IMPORTS, notes_of
from lightning_parts import SCRIPT as WITH_LIGHTNING

from stepwatch.instrument import versions

LOOP = """
from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks
def patchable():
    owners = torch.nn.Module, torch.utils.data.DataLoader, torch.autograd, torch.autograd.profiler
    values = [x for each in (*owners, torch.serialization) for x in vars(each).values()]
    return list(filter(callable, values)), list(hooks)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
import stepwatch
with stepwatch.profile("out", quiet=True, operators=True):
    before = patchable()
    for x in torch.utils.data.DataLoader(torch.ones(20, 4)):
        with stepwatch.span("work"):
            model(x).sum().backward()
        optimizer.step()
        if "marked" in sys.argv:
            stepwatch.step()
print(before == patchable())
"""


def as_torch(version):
    return f"{BEFORE_IMPORTS}\nimport sys, torch; torch.__version__ = {version!r}; {AFTER_IMPORTS}"


def warnings_of(done):
    assert done.returncode == 0, done.stderr
    prefix = "stepwatch: warning: "
    return [x.removeprefix(prefix) for x in done.stderr.splitlines() if x.startswith(prefix)]


@pytest.mark.parametrize(
    ("text", "is_too_old", "is_known"),
    [
        ("1.13.1", True, False),
        ("2.3.1+cu121", True, False),
        ("2.4.0a0+f70bd71a48.nv24.06", False, True),
        ("2.10.0", False, True),
        ("2.14.9", False, True),
        ("2.99.0.dev20270101", False, False),
        ("3.0.0", False, False),
        ("unknown", False, False),
    ],
)
def test_reading_a_version(monkeypatch, text, is_too_old, is_known):
    monkeypatch.setattr("torch.__version__", text)
    assert (versions.is_too_old("torch"), versions.knows_torch()) == (is_too_old, is_known)


@pytest.mark.parametrize("steps", ["marked", "unmarked"])
def test_a_torch_that_is_too_old_gets_no_hook(workspace, steps):
    without_new_names = "import torch._dynamo; del torch.compiler.is_dynamo_compiling"
    script = workspace.write(as_torch("2.3.1"), without_new_names, LOOP)
    done = workspace.python(script, steps)
    (warning,) = warnings_of(done)
    assert warning.startswith("torch 2.3 is too old for stepwatch, which needs 2.4 or later.")
    assert done.stdout == "True\n"
    report = workspace.report()
    assert warning in report.notes and not (report.windows and report.windows.kept)
    assert report.steps.count == (20 if steps == "marked" else 0)
    assert [(each.name, each.calls) for each in report.spans] == [("work", 20)]


@pytest.mark.parametrize("version", ["2.99.0", "unknown"])
def test_a_newer_torch_has_steps_and_windows_but_no_modules(workspace, version):
    (warning,) = warnings_of(workspace.python(workspace.write(as_torch(version), LOOP)))
    assert "is not known" in warning and "Modules are not named" in warning
    report = workspace.report()
    assert (report.steps.count, report.steps.updates, len(report.windows.kept)) == (20, 20, 1)
    assert warning in report.notes and not report.modules


COMPILED = """
import stepwatch
from stepwatch import iterate, span
timer, waiting = span("outside"), span("outside", sync=True)
def inner(x):
    with span("inside"):
        for scale in iterate([2, 3]):
            x = x * scale
    return x
def outer(x):
    with timer, waiting:
        return inner(x)
# An older Dynamo enters no context manager that was made outside, unless a rule tells it how.
class Plain:
    def __enter__(self): pass
    def __exit__(self, *exception): pass
def enter(plain, x):
    with plain:
        return x + 1
try:
    torch.compile(enter, backend="eager", fullgraph=True)(Plain(), torch.ones(()))
    function = outer
except torch._dynamo.exc.Unsupported:
    assert torch.torch_version.__version__ < "2.14"
    function = inner
with stepwatch.profile("out", quiet=True):
    print(torch.compile(function, backend="eager", fullgraph=True)(torch.ones(())).item())
    outer(torch.ones(()))
rules = torch._dynamo.variables.builder.VariableBuilder._type_dispatch()
print(type(timer) in rules)
"""
EVERY_RULE_FAILS = """
from stepwatch.instrument.torch import dynamo
def failing(module):
    raise AttributeError("it is gone")
dynamo._skip_our_frames = dynamo._substitute_our_functions = dynamo._ignore_span_objects = failing
"""
RECORDING = "import stepwatch; stepwatch.profile('second', quiet=True).start()"


def test_a_newer_dynamo_is_not_told_of_our_types(workspace):
    done = workspace.python(workspace.write(as_torch("2.99.0"), COMPILED))
    (warning,) = warnings_of(done)
    assert done.stdout.split() == ["6.0", "False"]
    report = workspace.report()
    assert warning.startswith("torch 2.99 is not known") and warning in report.notes
    assert {each.name: each.calls for each in report.spans} == {"outside": 2, "inside": 1}


CUSTOM_OPTIMIZER = """
class Sign(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            each.add_(each.grad.sign(), alpha=-0.01)
torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
optimizer = Sign(model.parameters(), {})
step = torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)
model(torch.ones(8)).sum().backward()
step()
print(model.weight.tolist())
"""


def test_a_compiled_optimizer_ends_as_it_does_alone(workspace):
    script = workspace.write(BEFORE_IMPORTS, "import torch", CUSTOM_OPTIMIZER)
    alone, watched = workspace.python(script), workspace.run(script)
    assert watched.stdout == alone.stdout != ""
    assert "warning" not in watched.stderr.replace(alone.stderr, "").lower()


@pytest.mark.parametrize("core", ["c", "python"])
def test_whole_graphs_compile_when_no_rule_can_be_applied(workspace, core):
    sources = BEFORE_IMPORTS, "import torch", EVERY_RULE_FAILS, COMPILED
    done = workspace.python(workspace.write(*sources), STEPWATCH_CORE=core)
    assert len(warnings_of(done)) == 1
    assert done.stdout.split()[:2] == ["6.0", "False"]
    done = workspace.python(workspace.write(*sources[:3], RECORDING, CUSTOM_OPTIMIZER))
    assert done.returncode == 0, done.stderr


SHARDED = """
from torch.distributed.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh
import stepwatch
from stepwatch.instrument.torch.distributed import _hook_first
with stepwatch.profile("out", quiet=True):
    torch.distributed.init_process_group("gloo", "file://" + sys.argv[1], rank=0, world_size=1)
    for _ in range(2):
        fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (1,)))
    tensor = torch.ones(1, requires_grad=True) * 2
    tensor.register_hook(print)
    _hook_first(tensor, id)
    assert list(tensor._backward_hooks.values()) == [print]
    torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 is not covered before 2.6")
def test_a_newer_torch_keeps_the_order_of_its_hooks_and_fsdp2_is_not_compared(workspace):
    script = workspace.write(as_torch("2.99.0"), SHARDED)
    (warning,) = warnings_of(workspace.python(script, str(workspace.folder / "store")))
    assert warning.endswith("FSDP2's ranks are not compared.")
    assert warning in workspace.report().notes


OLD_LIGHTNING = """
lightning.__version__ = "2.1.4"
import stepwatch
if sys.argv[1] == "given":
    trainer_with(StepwatchProfiler("out", quiet=True)).fit(Net(), loader(6))
else:
    with stepwatch.profile("out", quiet=True):
        trainer_with().fit(Net(), loader(6))
"""
OLD_TRANSFORMERS = """
import sys, torch, transformers, stepwatch
from stepwatch.transformers import StepwatchCallback
sys.modules["transformers"].__version__ = "4.44.2"
class Net(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": super().forward(x).sum()}
def train(*callbacks):
    options = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "use_cpu": True}
    arguments = transformers.TrainingArguments("saved", report_to=[], save_strategy="no", **options)
    data = [{"x": torch.ones(1), "labels": 0}] * 6
    transformers.Trainer(Net(1, 1), arguments, None, data, callbacks=list(callbacks)).train()
if sys.argv[1] == "given":
    train(StepwatchCallback("out", quiet=True))
else:
    with stepwatch.profile("out", quiet=True):
        train()
"""


@pytest.mark.parametrize("adapter", ["given", "not given"])
@pytest.mark.parametrize("name", ["lightning 2.1", "transformers 4.44"])
def test_a_trainer_that_is_too_old_is_a_plain_loop(workspace, name, adapter):
    is_lightning = name.startswith("lightning")
    sources = (WITH_LIGHTNING, OLD_LIGHTNING) if is_lightning else (OLD_TRANSFORMERS,)
    (warning,) = warnings_of(workspace.python(workspace.write(*sources), adapter))
    report = workspace.report()
    assert warning.startswith(f"{name} is too old") and warning in report.notes
    assert (report.stage, report.steps.count, report.steps.updates) == (None, 6, 6)


NEWER_PYTHON = """
import json, sys, time, stepwatch
from stepwatch.record.sampling.sampler import stacks
searches = []
stacks.Sampler = lambda *arguments: searches.append(arguments)
sys.version_info = (3, 15, 0, "final", 0)
with stepwatch.profile("out", quiet=True):
    for _ in stepwatch.iterate(range(5)):
        time.sleep(0.1)
        stepwatch.step()
print(json.dumps(searches))
"""


def test_a_newer_pythons_memory_is_not_read(workspace):
    done = workspace.python(workspace.write(NEWER_PYTHON))
    assert json.loads(done.stdout) == [], done.stderr
    assert "The sampler had to wait for the GIL" in notes_of(workspace.report())
