"""What a job's launcher, folder and start-up can be like."""

import signal
import sys

import pytest
from harness import STEPWATCH, TINY_MODEL, notes_of

import stepwatch

STEPS = """
import os, signal, sys, time, stepwatch
for step in stepwatch.iterate(range(60)):
    if step == 30:
        {}
    time.sleep(0.01)
    stepwatch.step()
"""


def test_a_suspension_is_no_part_of_the_loop(workspace):
    suspend = "os.system(f'kill -STOP {os.getpid()}; sleep 5; kill -CONT {os.getpid()}')"
    workspace.run(workspace.write(STEPS.format(suspend)))
    report = workspace.report()
    assert report.steps.count == 60 and "suspended for" in notes_of(report)
    assert report.loop_s < 4 and sum(each.total_s for each in report.functions) < 4


@pytest.mark.parametrize("form", [[], ["--", "env", sys.executable]], ids=["python", "command"])
def test_the_exit_status_is_kept_where_sigchld_is_ignored(workspace, form):
    script = workspace.write("import signal; exit(3 + signal.getsignal(signal.SIGCHLD))")
    ignoring = "import os, signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); "
    ignoring += "os.execv(sys.executable, sys.argv[1:])"
    done = workspace.python("-c", ignoring, *STEPWATCH, "run", *form, script)
    assert done.returncode == 3 + signal.SIG_IGN


def test_any_signal_that_would_end_stepwatch_goes_to_its_child(workspace):
    script = """
    import os, signal
    numbers = {signal.SIGVTALRM, signal.SIGPROF, signal.SIGIO, signal.SIGXCPU, signal.SIGRTMIN}
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    for number in numbers:
        os.kill(os.getppid(), number)
        assert signal.sigtimedwait([number], 60)
    """
    workspace.run("--", "env", sys.executable, workspace.write(script))


def test_with_no_place_for_the_default_folder_the_job_still_runs(workspace, monkeypatch, capfd):
    workspace.write("", name="stepwatch-runs")
    done = workspace.stepwatch("run", workspace.write("exit(3)"))
    assert done.returncode == 3 and "with --out. Training goes on" in done.stderr
    monkeypatch.chdir(workspace.folder)
    with stepwatch.profile() as profiler:
        stepwatch.step()
    assert "can't record into" in capfd.readouterr().err and not profiler.report().steps.count


def test_a_module_named_like_one_we_need_and_training_at_exit(workspace):
    workspace.write("import torch; DEVICE = torch.device('cpu')", name="resource.py")
    first = """
    import atexit, importlib.util, sys
    atexit.register(lambda: [train_on(x) for x in batches(7)])
    assert importlib.util.find_spec("torch") and "stepwatch" not in sys.modules
    """
    last = "import resource; assert resource.DEVICE; [train_on(x) for x in batches(5)]"
    done = workspace.run("--", sys.executable, workspace.write(first, TINY_MODEL, last))
    assert "warning" not in done.stderr and workspace.report().steps.count == 12
