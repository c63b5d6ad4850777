"""`stepwatch run` and `profile()` cover child processes, and leave other processes alone."""

import json
import os
import sys

import pytest
from harness import STEPWATCH, TINY_MODEL, notes_of, notes_on_the_script

import stepwatch

SPANS_IN_WORKERS = """
import multiprocessing, sys, torch, stepwatch
class Samples(torch.utils.data.Dataset):
    def __init__(self):
        self.timer = stepwatch.span("decode")
    def __len__(self):
        return 12
    def __getitem__(self, index):
        with self.timer:
            return torch.ones(4)
def main():
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(
        Samples(), 2, num_workers=2, multiprocessing_context=sys.argv[1]
    )
    with stepwatch.span("before the workers"):
        pass
    with stepwatch.span("around the workers"):
        for x in loader:
            model(x).mean().backward()
            optimizer.step()
if __name__ == "__main__":
    if sys.argv[2:]:
        with stepwatch.profile("out"):
            main()
    else:
        main()
"""


@pytest.mark.parametrize(
    ("method", "inside"), [("fork", False), ("fork", True), ("spawn", True), ("forkserver", False)]
)
def test_spans_in_loader_workers_are_counted_once(workspace, method, inside):
    script = workspace.write(SPANS_IN_WORKERS)
    done = workspace.python(script, method, "inside") if inside else workspace.run(script, method)
    report = workspace.report()
    assert (report.status, report.ranks, report.steps.count) == ("complete", 1, 6), done.stderr
    calls = {span.name: span.calls for span in report.spans}
    assert calls == {"decode": 12, "before the workers": 1, "around the workers": 1}
    assert notes_on_the_script(report) == []


def test_resources_take_in_the_workers(workspace):
    script = """
    class Busy(torch.utils.data.Dataset):
        def __len__(self):
            return 50
        def __getitem__(self, index):
            until = time.process_time() + 0.05
            while time.process_time() < until:
                pass
            return torch.ones(4)
    held = torch.ones(100_000_000, dtype=torch.uint8)
    for x in torch.utils.data.DataLoader(Busy(), num_workers=1):
        train_on(x)
    """
    workspace.run(workspace.write(TINY_MODEL, script))
    report = workspace.report()
    used = report.resources
    assert used.workers == 1
    assert used.worker_cpu_cores * report.loop_s == pytest.approx(2.5, rel=0.2)
    assert used.cpu_cores < used.worker_cpu_cores
    assert 0 < used.worker_memory_bytes < 100e6 < used.memory_bytes  # it shares what is held
    assert used.total_memory_bytes - used.memory_bytes < 100e6


def test_torchrun_ranks_write_a_file_each(workspace):
    script = """
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    for x in batches(7):
        train_on(x)
    torch.distributed.destroy_process_group()
    """
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    workspace.run(
        "--", *launcher, *loopback, workspace.write(TINY_MODEL, script), GLOO_SOCKET_IFNAME="lo"
    )
    report = workspace.report()
    assert (report.status, report.ranks, report.steps.count) == ("complete", 2, 7)
    assert len(list(workspace.out.glob("rank-1-*"))) == 1
    assert report.phases["sync"].total_s > 0


def test_ranks_that_each_call_profile_share_a_folder(workspace):
    script = workspace.write("import stepwatch\nwith stepwatch.profile('out'):\n stepwatch.step()")
    codes = [workspace.python(script, RANK=rank, WORLD_SIZE="2").returncode for rank in "010"]
    assert codes == [0, 0, 1]
    assert "already holds a run" in workspace.python(script, RANK="2", WORLD_SIZE="4").stderr
    assert (workspace.report().ranks, workspace.report().steps.count) == (2, 1)


def test_scripts_run_one_after_another_add_up(workspace):
    script = workspace.write("import stepwatch\nfor _ in range(4): stepwatch.step()")
    workspace.run("--", "sh", "-c", f"{sys.executable} {script} && {sys.executable} {script}")
    assert (workspace.report().ranks, workspace.report().steps.count) == (1, 8)


def test_a_profile_block_under_stepwatch_run_fills_both_folders(workspace):
    script = """
    import stepwatch
    stepwatch.step()
    with stepwatch.profile("inner", quiet=True):
        stepwatch.step(), stepwatch.step()
    stepwatch.step()
    """
    workspace.run(workspace.write(script))
    assert workspace.report().steps.count == 4
    assert stepwatch.load(workspace.folder / "inner").report().steps.count == 2


def test_a_child_that_outlives_the_block_stops_recording(workspace):
    script = """
    import os, time, stepwatch
    with stepwatch.profile("out", quiet=True):
        go, allow = os.pipe()
        if not os.fork():
            os.read(go, 1)
            with stepwatch.span("late"):
                pass
            os._exit(0)
    os.write(allow, b".")
    os.wait()
    """
    assert workspace.python(workspace.write(script)).returncode == 0
    assert workspace.report().spans == []


DESCRIBE_SELF = """
import json, sys
print(json.dumps([__name__, sys.argv, sys.path, sys.stdin.read(), sorted(sys.modules)]))
"""


@pytest.mark.parametrize("form", [["pack/train.py"], ["-m", "pack.train"]])
def test_a_script_without_torch_sees_nothing_of_us(workspace, form):
    workspace.write(DESCRIBE_SELF, name="pack/train.py")
    arguments = [*form, "--out", "x", "--", "-m", "--help"]
    bare = workspace.finish(workspace.start(sys.executable, *arguments, PYTHONPATH=""), "typed")
    done = workspace.finish(workspace.start_run(*arguments, PYTHONPATH=""), "typed")
    bare, watched = json.loads(bare.stdout), json.loads(done.stdout)
    assert watched[:4] == bare[:4]
    assert set(watched[4]) - set(bare[4]) <= {"sitecustomize", "atexit"}
    assert "no Python process imported torch" in notes_of(workspace.report())


@pytest.mark.parametrize(
    ("command", "is_in_place"),
    [
        (["--", sys.executable, "-u"], True),
        (["--", "./program"], True),
        (["--", sys.executable, "-W", "ignore", "-I"], False),
        (["--", "env", sys.executable], False),
    ],
)
def test_which_commands_take_the_place_of_stepwatch(workspace, command, is_in_place):
    source = "import os; print(os.getpid())"
    workspace.write(f"#!{sys.executable}", source, name="program")
    (workspace.folder / "program").chmod(0o755)
    process = workspace.start_run(*command, workspace.write(source), "-I")
    assert (int(workspace.finish(process).stdout) == process.pid) == is_in_place


def test_the_users_own_sitecustomize_still_runs(workspace):
    workspace.write("MINE = True; print('customised')", name="site/sitecustomize.py")
    script = workspace.write(
        "import sitecustomize, stepwatch; print(sitecustomize.MINE); stepwatch.step()"
    )
    done = workspace.run(script, PYTHONPATH=str(workspace.folder / "site"))
    assert done.stdout.splitlines()[-2:] == ["customised", "True"]
    assert workspace.report().steps.count == 1


def test_safetensors_as_the_first_import(workspace):
    loop = "for x in batches(2):\n train_on(x); save_file({'x': x}, 'x.safetensors')"
    done = workspace.run(
        workspace.write("from safetensors.torch import save_file", TINY_MODEL, loop)
    )
    assert "warning" not in done.stderr
    assert workspace.report().phases["checkpoint"].total_s > 0


def test_an_environment_without_stepwatch_warns_and_trains(workspace):
    workspace.write("", name="torch/__init__.py")
    workspace.python("-m", "venv", "--without-pip", "other")
    done = workspace.run(
        "--", "other/bin/python", workspace.write("import torch; print('trained')")
    )
    assert done.stdout == "trained\n"
    assert "Install stepwatch in that environment" in done.stderr


def test_disabled_means_no_folder_and_no_hooks(workspace):
    script = """
    import os, stepwatch
    with stepwatch.profile("inner") as profiler, stepwatch.span("a"):
        profiler.step()
        print(type(os._exit).__name__)
    assert profiler.report().steps.count == 0 and "DISABLE" in str(profiler.report())
    raise SystemExit(4)
    """
    done = workspace.run(workspace.write(script), exit_code=4, STEPWATCH_DISABLE="1")
    assert (done.stdout, done.stderr) == ("builtin_function_or_method\n", "")
    assert os.listdir(workspace.folder) == ["train.py"]


def test_the_python_core_records_the_same_and_says_so(workspace):
    script = workspace.write(TINY_MODEL, "for x in batches(9, num_workers=1): train_on(x)")
    workspace.run(script, STEPWATCH_CORE="python")
    report = workspace.report()
    assert (report.steps.count, report.steps.updates, report.run.core) == (9, 9, "python")
    assert "Python core" in notes_of(report)


def test_importing_and_reporting_load_nothing_heavy(workspace):
    workspace.run(workspace.write("import stepwatch; stepwatch.step()"))
    check = """
    import sys, stepwatch
    print(*{"numpy", "rich", "click", "msgspec", "psutil", "torch"} & set(sys.modules))
    str(stepwatch.load("out").report())
    print("torch" in sys.modules)
    """
    assert workspace.python(workspace.write(check)).stdout == "\nFalse\n"
    assert workspace.finish(workspace.start(*STEPWATCH, "--version")).stdout.startswith(
        "stepwatch "
    )


REAL_LOOPS = """
import io, json, stepwatch
def work(x):
    time.sleep(0.004)
    return model(x).square().mean()
def slowly(source):
    for item in source:
        time.sleep(0.006)
        yield item
def plain(source):
    for x in source:
        optimizer.zero_grad()
        work(x).backward()
        optimizer.step()
def everything(source):
    for index, x in enumerate(source, 1):
        work(x).backward()
        if index % 4 == 0:
            optimizer.step()
        if index % 100 == 0:
            with torch.no_grad():
                for x in batches(10):
                    work(x)
            torch.save(model.state_dict(), io.BytesIO())
def inference(source):
    with torch.no_grad():
        for x in source:
            work(x)
plain(batches(2))
for name, loop, source in [
    ("loader", plain, batches(300)),
    ("generator", plain, slowly(torch.randn(300, 2, 4))),
    ("slices", plain, torch.randn(300, 2, 4)),
    ("everything", everything, batches(300, num_workers=1)),
    ("inference", inference, batches(300)),
]:
    with stepwatch.profile(name, quiet=True) as profiler:
        time.sleep(0.1)
        start = time.perf_counter()
        loop(source)
        wall_s = time.perf_counter() - start
        time.sleep(0.1)
    report = profiler.report()
    phases_s = sum(phase.total_s for phase in report.phases.values())
    print(json.dumps([name, report.steps.count, phases_s, wall_s]))
"""


def test_phases_add_up_to_the_wall_time_on_the_real_clock(workspace):
    done = workspace.python(workspace.write(TINY_MODEL, REAL_LOOPS))
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(results) == 5, done.stderr
    for name, steps, phases_s, wall_s in results:
        assert (name, steps, phases_s) == (name, 300, pytest.approx(wall_s, rel=0.01))


def test_the_example(workspace, request):
    done = workspace.run(str(request.config.rootpath / "examples/digits.py"), "--epochs", "1")
    report = workspace.json_report()
    assert (report["steps"]["count"], report["steps"]["validation_batches"]) == (47, 5)
    assert report["run"]["core"] == "c"
    for phase in ("data", "forward", "backward", "optimizer", "validation", "checkpoint"):
        assert f"\n{phase} " in done.stderr
