"""The first release's pickles load and work, and today's hold only names that will last."""

import importlib
import pickle
import pickletools
import pkgutil
import zipfile
from pathlib import Path

import lightning_parts
import msgspec
import pytest
import torch
from harness import RELEASE

import stepwatch
import stepwatch.lightning
from stepwatch.api.old_names import OLD_NAMES

# Windows are read in a helper process.
pytestmark = [
    pytest.mark.process,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*LeafSpec"),
]

KEPT_NAMES = (Path(__file__).parent / "pickled_names.txt").read_text().split()


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    """The pickles' paths are relative."""
    monkeypatch.chdir(tmp_path)


def released(name, protocol=2):
    with zipfile.ZipFile(RELEASE / "pickles.zip") as archive:
        return pickle.loads(archive.read(f"{name}.{protocol}"))


def train(steps=6):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x in torch.utils.data.DataLoader(torch.ones(steps, 4)):
        with stepwatch.span("augment"):
            optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()


def fit(profiler):
    lightning_parts.run_stage(lightning_parts.trainer_with(profiler), "fit", lightning_parts.Net())


def test_each_loads_as_the_first_thing_to_import_stepwatch(workspace):
    script = """
    import os, pickle, sys, zipfile
    with zipfile.ZipFile(sys.argv[1]) as archive:
        pickles = {name: archive.read(name) for name in archive.namelist()}
    for name in (each for each in pickles if each.endswith(".2")):
        if not os.fork():
            assert "stepwatch" not in sys.modules
            first, second = (pickle.loads(pickles[name[:-1] + x]) for x in "24")
            assert type(first) is type(second) is type(pickle.loads(pickle.dumps(first)))
            os._exit(0)
        assert os.wait()[1] == 0, name
        print(name)
    """
    done = workspace.python(workspace.write(script), str(RELEASE / "pickles.zip"))
    assert done.returncode == 0 and "profile-running" in done.stdout, done.stderr


def test_spans_and_sources_are_timed(recorded):
    plain, waiting = released("span"), released("span-sync")
    assert plain is stepwatch.span("augment") and "sync=True" in repr(waiting)
    with recorded() as profiler:
        for _ in released("iterate"):
            with plain:
                stepwatch.step()
            waiting(lambda: None)()
    report = profiler.report()
    assert (report.steps.count, report.spans[0].calls) == (3, 6)


def test_schedules_functions_and_errors_are_todays():
    today = stepwatch.schedule(wait=2, warmup=1, active=2, repeat=1, skip_first=1)
    assert [*map(released("schedule"), range(9))] == [*map(today, range(9))]
    assert released("action") is stepwatch.Action.WARMUP
    for each in released("functions"):
        assert each is getattr(stepwatch, each.__name__)
    with pytest.raises(ValueError) as raised:
        stepwatch.load("nowhere")
    assert type(released("error")) is raised.type and "nowhere" in str(released("error"))


@pytest.mark.parametrize("state", ["new", "running", "stopped"])
def test_a_profiler_records_with_all_its_options(state, capsys):
    with released(f"profile-{state}") as profiler:
        train()
        assert profiler.step_num > 0
    report = profiler.report()
    assert profiler.out.name == ("new" if state == "new" else "run")
    assert (report.steps.count, report.windows.captured) == (6, 1)
    assert report.windows.utilization and report.function_profiles[0].span == "augment"
    assert len([*Path("traces").glob("worker.*.pt.trace.json.gz")]) == 1
    assert "'stepwatch/steps': 6" in capsys.readouterr().out


def test_a_profiler_prints_its_table(capsys):
    with released("profile-table"):
        train()
    assert "aten::addmm" in capsys.readouterr().out


def test_a_profiler_and_a_run_report_on_the_folder_that_they_had():
    with stepwatch.profile("run", quiet=True):
        train(steps=5)
    for name in ("profile-running", "profile-stopped", "run"):
        assert released(name).report().steps.count == 5


@pytest.mark.parametrize("state", ["new", "fitted"])
def test_the_lightning_profilers_profile_a_fit(state):
    for name in ("PassThrough", "Simple", "Advanced", "PyTorch"):
        fit(released(f"{name}Profiler-{state}"))
    for name in ("simple", "advanced"):
        assert "training_step" in Path(f"logs/fit-{name}.txt").read_text()
    assert "ProfilerStep" in Path("logs/fit-pytorch.txt").read_text()
    assert any(Path("traces").glob("*.pt.trace.json"))
    fit(profiler := released(f"StepwatchProfiler-{state}"))
    assert (profiler.report().steps.count, profiler.report().windows.captured) == (6, 1)


def test_modules_are_labelled():
    labels = released("RegisterRecordFunction")
    with torch.profiler.profile() as profiler, labels:
        labels._model(torch.ones(1))
    assert any(each.name.startswith("[pl][module]") for each in profiler.events())


def test_the_callback_records_a_trainer():
    transformers = pytest.importorskip("transformers")

    class Net(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).sum()}

    callback = released("StepwatchCallback")
    arguments = transformers.TrainingArguments(
        "output", max_steps=4, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True
    )
    rows = [{"x": torch.ones(4)}] * 32
    transformers.Trainer(Net(4, 1), arguments, train_dataset=rows, callbacks=[callback]).train()
    report = callback.report()
    assert (report.stage, report.steps.updates, report.windows.captured) == ("train", 4, 1)


def test_reports_windows_and_traces_can_be_read():
    report, traces, trace = released("report"), released("traces-report"), released("trace")
    assert report.findings[0] == released("finding") and released("finding").kind == "input"
    assert report.to_dict()["steps"]["count"] == 12
    assert "augment" in str(report) and "augment" in report.to_html()
    assert "aten::addmm" in released("key_averages").table(row_limit=-1)
    assert "aten::addmm" in released("window").key_averages().table(row_limit=-1)
    assert "aten::addmm" in traces.to_html() and "aten::addmm" in str(traces)
    for each in (trace, pickle.loads(pickle.dumps(trace))):
        assert each.report().traces[0].operators == traces.traces[0].operators


def test_a_checkpoints_hyperparameters_work():
    held = torch.load(RELEASE / "lightning.ckpt", weights_only=False)["hyper_parameters"]
    assert held["span"] is stepwatch.span("augment")
    with held["profile"]:
        fit(held["SimpleProfiler"])
    assert held["profile"].report().steps.count == 6 and Path("logs/fit-simple.txt").exists()


@pytest.mark.skipif(torch.__version__ < "2.7", reason="older ones can't allow a class by name")
def test_a_profiler_loads_with_weights_only_as_the_docs_say():
    path = RELEASE / "profile.pt"
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    ours = [(pkgutil.resolve_name(x), x) for x in names if x.startswith("stepwatch.")]
    with torch.serialization.safe_globals(ours):
        profiler = torch.load(path, weights_only=True)
    with profiler:
        train()
    assert profiler.report().steps.count == 6


def test_every_old_name_leads_somewhere():
    for module, names in OLD_NAMES.items():
        for old, new in names.items():
            assert getattr(importlib.import_module(module), old) is pkgutil.resolve_name(new)


def test_old_names_cost_other_programs_nothing(workspace):
    script = """
    import importlib.util, sys, stepwatch
    assert not importlib.util.find_spec("no_such_module")
    assert "stepwatch.api.old_names" not in sys.modules
    assert not importlib.util.find_spec("stepwatch.no_such_module")
    assert not hasattr(importlib.import_module("stepwatch._profiler"), "no_such_name")
    assert not {"stepwatch.api.reports", "stepwatch.windows"} & set(sys.modules)
    """
    done = workspace.python(workspace.write(script))
    assert done.returncode == 0, done.stderr


def names_in(content):
    """Of a pickle of protocol 2, in which one instruction has both the module and the name."""
    found = (x for opcode, x, _ in pickletools.genops(content) if opcode.name == "GLOBAL")
    return {each.replace(" ", ".") for each in found if each.startswith("stepwatch")}


def test_todays_pickles_hold_only_the_kept_names(pickled_today):
    """A new class in a pickle gets `@stable_name`, and a line in the list that stays for good."""
    with zipfile.ZipFile(pickled_today.folder / "pickles.zip") as archive:
        pickles = {x: archive.read(x) for x in archive.namelist() if x.endswith(".2")}
    names = set().union(*map(names_in, pickles.values()))
    # These are all that any report can hold, on a GPU and with many ranks too.
    reports = [type(pickle.loads(pickles[f"{x}.2"])) for x in ("report", "traces-report")]
    parts = structs_in(msgspec.inspect.multi_type_info(reports), set())
    names |= {f"{each.__module__}.{each.__name__}" for each in parts}
    assert "stepwatch.Profiler" in names and sorted(names - {*KEPT_NAMES}) == []


def structs_in(node, found):
    """The classes in msgspec's description of a type."""
    if isinstance(node, msgspec.inspect.StructType):
        if node.cls in found:
            return found
        found.add(node.cls)
    parts = msgspec.structs.astuple(node) if isinstance(node, msgspec.Struct) else node
    for each in parts if isinstance(parts, tuple) else ():
        structs_in(each, found)
    return found


def test_every_kept_name_can_be_unpickled():
    """One that has to move gets a row in OLD_NAMES."""
    for each in KEPT_NAMES:
        module, _, name = each.rpartition(".")
        assert callable(pickle.loads(f"c{module}\n{name}\n.".encode()))
