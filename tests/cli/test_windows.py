"""Windows from the command line, against real processes."""

import json
import os
import signal

import pytest
from harness import TINY_MODEL, notes_of, wait_until
from window_parts import names_in

UNTIL_TOLD = """
while not os.path.exists("stop"):
    for x in batches(10):
        time.sleep(0.005)
        train_on(x)
"""
TWO_RANKS = """
import torch.distributed as dist
def main(rank):
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
    net, stop = torch.nn.parallel.DistributedDataParallel(model), torch.zeros(1)
    while not stop:
        for x in batches(10):
            time.sleep(0.05 * rank)
            net(x).sum().backward()
            optimizer.step()
        stop += os.path.exists("stop")
        dist.all_reduce(stop)
torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""


def training(workspace, script, *options):
    process = workspace.start_run(
        *options, workspace.write(TINY_MODEL, script), GLOO_SOCKET_IFNAME="lo"
    )
    wait_until(lambda: list(workspace.out.glob("*.frames")) and workspace.report().steps.count)
    return process


def stop(workspace, process):
    (workspace.folder / "stop").touch()
    done = workspace.finish(process)
    assert done.returncode == 0, done.stderr


def test_operators_takes_one_window_and_the_report_shows_it(workspace):
    script = workspace.write(TINY_MODEL, "for x in batches(30): train_on(x)")
    done = workspace.run("--operators", "--profile-memory", "--peak-flops", "1e12", script)
    assert "1 captured of 1 requested" in done.stderr and "of the peak" in done.stderr
    assert "USDT" not in done.stderr and max(map(len, str(workspace.report()).splitlines())) <= 80
    report = json.loads(workspace.stepwatch("report", "out", "--json", "--by", "module").stdout)
    assert [(x["first_step"], x["steps"]) for x in report["windows"]["kept"]] == [(5, 3)]
    product = next(x for x in report["operators"] if x["name"] == "aten::addmm")
    assert (product["group"], product["calls"], product["memory_bytes"]) == ("Linear", 3, 24)


def test_a_window_that_is_open_when_the_script_fails_is_saved(workspace):
    script = workspace.write(TINY_MODEL, "for x in batches(9): train_on(x)\nraise KeyError")
    workspace.run("--schedule", "wait=1,warmup=1,active=4,repeat=3", script, exit_code=1)
    windows = workspace.report().windows
    assert [(x.first_step, x.steps) for x in windows.kept] == [(2, 4), (8, 1)]
    assert (windows.requested, windows.captured) == (3, 2)


def test_a_window_that_is_killed_is_noted_and_its_steps_left_out(workspace):
    process = training(
        workspace,
        UNTIL_TOLD,
        "--schedule",
        "wait=5,warmup=1,active=9999",
        "--max-window-steps",
        "9999",
    )
    wait_until(lambda: workspace.report().steps.window_count)
    os.killpg(process.pid, signal.SIGKILL)
    workspace.finish(process)
    report = wait_until(lambda: (report := workspace.report()).status == "killed" and report)
    assert "A window was lost" in notes_of(report)
    assert report.steps.count - report.steps.window_count in (4, 5)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ("wait=1,warmup=1,activ=3", "can't have 'activ'"),
        ("wait=1,active=3", "lacks warmup"),
        ("wait=1,warmup=one,active=3", "warmup can't be 'one'"),
        ("wait=1,warmup=1,active=0", "active can't be 0"),
    ],
)
def test_a_bad_schedule_runs_nothing(workspace, schedule, message):
    done = workspace.run("--schedule", schedule, workspace.write("print('ran')"), exit_code=2)
    assert message in done.stderr and not done.stdout and not workspace.out.exists()


def test_capture_from_a_live_run_and_from_one_that_has_ended(workspace):
    process = training(workspace, UNTIL_TOLD)
    done = workspace.stepwatch("capture", "out", "--steps", "4")
    assert done.returncode == 0 and "4 steps in" in done.stdout and "aten::addmm" in done.stdout
    again = json.loads(workspace.stepwatch("capture", "out", "--json").stdout)
    assert again["traces"][0]["steps"] == 3
    stop(workspace, process)
    assert [each.trigger for each in workspace.report().windows.kept] == ["request"] * 2
    assert not (workspace.out / "requests").exists()

    done = workspace.stepwatch("capture", "out")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "out has ended (complete)" in done.stderr


def test_capture_says_when_a_run_ends_or_stalls_while_it_waits(workspace):
    script = "for x in batches(5): train_on(x)\nwhile not os.path.exists('stop'): time.sleep(0.01)"
    process = training(workspace, script)
    assert (
        "gave no window in 2.00 s" in workspace.stepwatch("capture", "out", "--timeout", "2").stderr
    )
    waiting = workspace.start(*process.args[:3], "capture", "out")
    wait_until(lambda: list(workspace.out.glob("requests/*.reply")))
    stop(workspace, process)
    done = workspace.finish(waiting)
    assert done.returncode == 2 and "ended" in done.stderr


def test_all_ranks_capture_the_same_steps(workspace):
    process = training(workspace, TWO_RANKS)
    report = json.loads(workspace.stepwatch("capture", "out", "--json", "--steps", "4").stdout)
    stop(workspace, process)
    marks = [
        [name for name in names_in(path) if name.startswith("ProfilerStep#")]
        for path in workspace.out.glob("windows/rank-[01]-*")
    ]
    assert len(marks) == 2 and marks[0] == marks[1] and len(marks[0]) == 4
    assert (report["findings"][0]["kind"], report["findings"][0]["rank"]) == ("straggler", 1)
    assert ("straggler", 1) in [(x.kind, x.rank) for x in workspace.report().findings]


@pytest.mark.parametrize("steps", [4, 20])  # the thread ends inside the window, or after it
def test_training_on_a_thread_that_ends(workspace, steps):
    script = f"""
    import threading
    thread = threading.Thread(target=lambda: [train_on(x) for x in batches({steps})])
    thread.start()
    thread.join()
    """
    workspace.run(
        "--schedule", "wait=1,warmup=1,active=4,repeat=1", workspace.write(TINY_MODEL, script)
    )
    assert [(x.first_step, x.steps) for x in workspace.report().windows.kept] == [
        (2, min(4, steps - 2))
    ]


def test_an_update_written_by_hand_is_not_waited_for(workspace):
    script = """
    import torch
    weight = torch.ones(2, requires_grad=True)
    for x in torch.utils.data.DataLoader(torch.ones(30, 2)):
        (weight * x).sum().backward()
        weight.data -= 0.01 * weight.grad
    """
    workspace.run("--operators", workspace.write(script))
    report = workspace.report()
    assert [(x.first_step, x.steps) for x in report.windows.kept] == [(5, 3)]
    assert "accumulation" not in notes_of(report)
