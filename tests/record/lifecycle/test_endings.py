"""However a real process ends, it ends as it would have, and its steps are kept."""

import os
import signal
import sys
import time

import psutil
import pytest
from harness import TINY_MODEL, notes_of, wait_until

import stepwatch

# Without torch, to start quickly. The tests that use TINY_MODEL cover the same paths with it.
MARKED_STEPS = """
import os, signal, sys, time, stepwatch
def train(steps=25):
    for _ in range(steps):
        with stepwatch.span("work"):
            time.sleep(0.001)
        stepwatch.step()
"""
READY = "print(os.getpid(), flush=True)"


# Python takes stepwatch's place. Any other command is its child.
FORMS = {"in place": (), "as a child": ("--", "env", sys.executable)}


def started(workspace, *sources, form="in place"):
    process = workspace.start_run(*FORMS[form], workspace.write(*sources))
    return process, int(process.stdout.readline())


def assert_kept(workspace, status, steps=25):
    report = workspace.report()
    assert (report.status, report.steps.count) == (status, steps)
    assert [span.calls for span in report.spans] in ([steps], [])


@pytest.mark.parametrize(
    ("ending", "exit_code", "status"),
    [
        ("pass", 0, "complete"),
        ("sys.exit(0)", 0, "complete"),
        ("sys.exit(7)", 7, "failed"),
        ("os._exit(0)", 0, "complete"),
        ("os._exit(9)", 9, "failed"),
        ("raise OSError('boom')", 1, "failed"),
        ("raise KeyboardInterrupt", -signal.SIGINT, "interrupted"),
        ("os.kill(os.getpid(), signal.SIGTERM); print('went on')", -signal.SIGTERM, "interrupted"),
        ("os.chdir('/'); sys.stdout.close(); sys.stderr.close()", 0, "complete"),
        ("import threading; [t.join() for t in threading.enumerate()[1:]]", 0, "complete"),
    ],
)
@pytest.mark.parametrize("form", FORMS)
def test_the_exit_status_is_the_scripts_own(workspace, ending, exit_code, status, form):
    process = workspace.start_run(*FORMS[form], workspace.write(MARKED_STEPS, "train()", ending))
    assert process.wait() == exit_code
    assert (workspace.out / "report.html").exists(), "as soon as the command returns"
    done = workspace.finish(process)
    assert done.stdout == ""
    assert status in done.stderr and "25 steps" in done.stderr
    assert_kept(workspace, status)
    assert workspace.report().run.exit_code == exit_code


@pytest.mark.parametrize(("ending", "exit_code"), [("exit(3)", 3), ("os._exit(259)", 3)])
def test_the_exit_status_is_known_with_nothing_imported(workspace, ending, exit_code):
    process = workspace.start_run(workspace.write("import os", ending))
    assert process.wait() == exit_code
    assert (workspace.report().status, workspace.report().run.exit_code) == ("failed", exit_code)


def test_steps_before_an_exec_are_kept(workspace):
    workspace.run(workspace.write(MARKED_STEPS, "train(); os.execlp('true', 'true')"))
    assert_kept(workspace, "complete")


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("os.execlp('true', 'true')", "complete"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "killed"),
        ("exec_in_vain(); train(); flush(); os.kill(os.getpid(), 9)", "killed"),
    ],
)
def test_an_end_that_an_older_kernel_does_not_tell_of(workspace, ending, status):
    """With no pidfd, and with the status gone once the parent has waited."""
    older = """
    import os, sys, stepwatch.cli.main, stepwatch.launch.watcher
    vars(os).pop("pidfd_open", None)
    stepwatch.launch.watcher._found_by_the_kernel = lambda *_: None
    stepwatch.cli.main.main()
    """
    helpers = """
    flush = stepwatch.instrument.session.write_now
    def exec_in_vain():
        try:
            os.execv("absent", ["absent"])
        except OSError:
            pass
    """
    script = workspace.write(MARKED_STEPS, helpers, "train(); flush()", ending)
    done = workspace.python(workspace.write(older, name="older.py"), "run", "--out", "out", script)
    assert status in done.stderr and workspace.report().status == status


def test_a_command_that_can_not_start_leaves_no_run_and_no_report(workspace):
    broken = "import os, stepwatch.cli.main as x; os.execvpe = lambda *_: os.stat(''); x.main()"
    done = workspace.python("-c", broken, "run", workspace.write(""))
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "can't start" in done.stderr
    assert not list(workspace.folder.glob("stepwatch-runs/*"))


def test_a_traceback_shows_no_frame_of_ours(workspace):
    script = workspace.write(
        TINY_MODEL, "for x in batches(6): train_on(x)", "model(x).mean().backward(x)"
    )
    bare = workspace.python(script)
    assert workspace.run(script, exit_code=1).stderr.startswith(bare.stderr)
    assert_kept(workspace, "failed", 6)


TARGETS = [("in place", "script"), ("in place", "group")]
TARGETS += [("as a child", each) for each in ("stepwatch", "script", "group", "tree")]


def send(number, target, process, pid):
    tree = [each.pid for each in psutil.Process(process.pid).children(recursive=True)]
    chosen = {"stepwatch": [process.pid], "script": [pid], "group": [-process.pid]}
    for each in chosen.get(target, [*tree, process.pid]):
        os.kill(each, number)


@pytest.mark.parametrize(("form", "target"), TARGETS)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_every_step(workspace, number, form, target):
    process, pid = started(workspace, MARKED_STEPS, "train()", READY, "time.sleep(60)", form=form)
    send(number, target, process, pid)
    done = workspace.finish(process)
    assert done.returncode == -number
    assert "25 steps" in done.stderr
    assert_kept(workspace, "interrupted")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_the_middle_of_real_training(workspace, number):
    loop = """
    for step, x in enumerate(batches(10**6), 1):
        train_on(x)
        os.write(finished, b".")
        if step == 500:
            print(os.getpid(), flush=True)
    """
    process, pid = started(workspace, TINY_MODEL, "finished = os.open('log', os.O_CREAT | 1)", loop)
    os.kill(pid, number)
    assert workspace.finish(process).returncode == -number
    finished = (workspace.folder / "log").stat().st_size
    report = workspace.report()
    assert report.status == "interrupted"
    assert report.steps.count in (finished, finished + 1), "it can land just before the write"


@pytest.mark.parametrize(("form", "target"), TARGETS)
@pytest.mark.parametrize(
    ("then", "exit_code"),
    [
        ("sys.exit(0)", 0),
        ("os._exit(3)", 3),
        ("signal.signal(number, signal.SIG_DFL); signal.raise_signal(number)", -signal.SIGTERM),
    ],
)
def test_a_script_that_saves_on_sigterm_still_does_and_only_once(
    workspace, form, target, then, exit_code
):
    handler = f"""
    def save(number, frame):
        print("saving")
        time.sleep(0.3)
        open("checkpoint", "w").close()
        {then}
    assert signal.signal(signal.SIGTERM, save) == signal.SIG_DFL
    """
    sources = MARKED_STEPS, handler, "train()", READY, "time.sleep(60)"
    process, pid = started(workspace, *sources, form=form)
    send(signal.SIGTERM, target, process, pid)
    done = workspace.finish(process)
    assert (done.returncode, done.stdout) == (exit_code, "saving\n")
    assert (workspace.folder / "checkpoint").exists()
    assert_kept(workspace, "interrupted")


@pytest.mark.parametrize("library", ["CDLL", "PyDLL"], ids=["without the GIL", "holding the GIL"])
def test_sigterm_ends_a_process_that_is_blocked_in_native_code(workspace, library):
    block = f"""
    import ctypes
    if {library == "PyDLL"}:  # then only what was written before is kept
        stepwatch.instrument.session.write_now()
    libc, mutex = ctypes.{library}(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    {READY}
    libc.pthread_mutex_lock(mutex)
    """
    process, pid = started(workspace, MARKED_STEPS, "train()", block)
    time.sleep(0.1)
    os.kill(pid, signal.SIGTERM)
    assert workspace.finish(process).returncode == -signal.SIGTERM
    assert_kept(workspace, "interrupted")


def test_sigterm_ends_a_process_whose_other_thread_never_releases_the_gil(workspace):
    block = f"""
    import threading
    {READY}
    threading.Thread(target=lambda: sum(range(10**15))).start()
    """
    process, pid = started(workspace, MARKED_STEPS, "train()", block)
    time.sleep(0.1)
    os.kill(pid, signal.SIGTERM)
    assert workspace.finish(process).returncode == -signal.SIGTERM


def test_other_threads_stop_at_an_unhandled_sigterm(workspace):
    """The last write is held up, as by a slow disk, and they must not use that time."""
    script = """
    import threading
    def slowly(event, arguments):
        if event == "open" and str(arguments[0]).endswith(".frames"):
            time.sleep(0.3), os.write(1, b"written\\n")
    def beside():
        try:
            while True:
                time.sleep(0.01), os.write(1, b"tick\\n")
        finally:
            os.write(1, b"unwound\\n")
    train(), stepwatch.instrument.session.write_now(), sys.addaudithook(slowly)
    threading.Thread(target=beside).start()
    time.sleep(0.05), os.write(1, b"sent\\n"), os.kill(os.getpid(), signal.SIGTERM)
    """
    done = workspace.run(workspace.write(MARKED_STEPS, script), exit_code=-signal.SIGTERM)
    after_the_signal = done.stdout.partition("sent")[2].split()
    assert "written" in after_the_signal and "unwound" not in after_the_signal
    assert after_the_signal.count("tick") <= 3, "of the 30 that there was time for"
    assert_kept(workspace, "interrupted")


def test_a_fork_made_while_the_process_dies_does_not_outlive_it(workspace):
    """An audit hook runs on our writer's thread, and so is sure to fork at that time."""
    script = """
    def fork(event, arguments):
        if event == "open" and str(arguments[0]).endswith(".frames") and is_sent:
            os.write(1, b"forking")
            if not os.fork():
                os.write(1, b", and lives"), os._exit(0)
            os.wait()
    is_sent = False
    train(), stepwatch.instrument.session.write_now(), sys.addaudithook(fork)
    is_sent = True; os.kill(os.getpid(), signal.SIGTERM)
    """
    done = workspace.run(workspace.write(MARKED_STEPS, script), exit_code=-signal.SIGTERM)
    assert "forking" in done.stdout and "lives" not in done.stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_handler_that_was_set_before_any_import(workspace, number):
    first = f"import signal; signal.signal({number}, lambda *_: print('handled'))"
    script = workspace.write(first, MARKED_STEPS, f"train(); os.kill(os.getpid(), {number})")
    assert workspace.run(script).stdout == "handled\n"
    assert_kept(workspace, "interrupted")


def test_a_failed_command_is_not_called_running_for_a_child_that_waits_for_its_end(workspace):
    script = """
    (gone, there), (trained, tell) = os.pipe(), os.pipe()
    if not os.fork():
        os.close(there), train(), stepwatch.instrument.session.write_now(), os.close(tell)
        os.read(gone, 1), os._exit(0)
    os.close(tell), os.read(trained, 1), os._exit(1)
    """
    assert (
        "failed (exit 1)"
        in workspace.run(workspace.write(MARKED_STEPS, script), exit_code=1).stderr
    )


def test_sigterm_to_a_whole_job_with_loader_workers(workspace):
    loop = f"""
    for step, x in enumerate(batches(1000, num_workers=2), 1):
        train_on(x)
        if step == 50:
            {READY}
            time.sleep(60)
    """
    # The workers' deaths make torch raise on the main thread, which must not reach our work.
    process, _ = started(workspace, TINY_MODEL, loop)
    os.killpg(process.pid, signal.SIGTERM)
    assert "switched off" not in workspace.finish(process).stderr
    assert_kept(workspace, "interrupted", 50)


def test_a_pool_that_terminates_its_workers_as_they_exit(workspace):
    pool = """
    import multiprocessing
    def work(_):
        with stepwatch.span("task"):
            pass
    for _ in range(8):
        with multiprocessing.get_context("fork").Pool(3) as pool:
            pool.map(work, range(10), chunksize=1)
    """
    workspace.run(workspace.write(MARKED_STEPS, pool))
    assert workspace.report().spans[0].calls == 80


def test_a_native_handler_that_chains_to_ours(workspace):
    script = """
    import faulthandler
    with stepwatch.profile("first", quiet=True):
        faulthandler.register(signal.SIGTERM, chain=True)
    with stepwatch.profile("out"):
        train()
        os.kill(os.getpid(), signal.SIGTERM)
    """
    done = workspace.python(workspace.write(MARKED_STEPS, script))
    assert (done.returncode, done.stderr.count("Current thread")) == (-signal.SIGTERM, 1)
    assert_kept(workspace, "interrupted")


@pytest.mark.parametrize("target", ["stepwatch", "group"])
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGXCPU, signal.SIGRTMIN + 1])
@pytest.mark.parametrize("form", FORMS)
def test_a_schedulers_warning_reaches_the_script(workspace, number, target, form):
    handler = f"signal.signal({number}, lambda *_: (print('warned'), time.sleep(0.2), sys.exit()))"
    process, pid = started(workspace, MARKED_STEPS, handler, READY, "time.sleep(60)", form=form)
    assert (pid == process.pid) == (form == "in place") and not psutil.Process(pid).children()
    os.kill(process.pid if target == "stepwatch" else -process.pid, number)
    done = workspace.finish(process)
    assert (done.returncode, done.stdout) == (0, "warned\n")


def test_a_closed_stderr_does_not_stop_the_script(workspace):
    script = """
    closed, open_end = os.pipe()
    os.close(closed), os.dup2(open_end, 2)
    with stepwatch.profile("out"):
        train()
    print("went on")
    """
    done = workspace.python(workspace.write(MARKED_STEPS, script), PYTHONUNBUFFERED="")
    assert (done.returncode, done.stdout) == (0, "went on\n")


def test_an_ignored_sigterm_stays_ignored(workspace):
    script = "signal.signal(15, signal.SIG_IGN); train(); os.kill(os.getpid(), 15); train()"
    workspace.run(workspace.write(MARKED_STEPS, script))
    assert_kept(workspace, "complete", 50)


def test_lightning_stops_gracefully_on_sigterm(workspace):
    fit = """
    import lightning
    class Module(lightning.LightningModule):
        def training_step(self, x, index):
            if index == 4:
                os.kill(os.getpid(), signal.SIGTERM)
            return model(x).mean()
        def configure_optimizers(self):
            return optimizer
    class Farewell(lightning.Callback):
        def on_exception(self, trainer, module, error):
            print(type(error).__name__, trainer.global_step)
    options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer = lightning.Trainer(callbacks=[Farewell()], enable_model_summary=False, **options)
    trainer.fit(Module(), batches(20))
    """
    assert workspace.run(workspace.write(TINY_MODEL, fit)).stdout == "SIGTERMException 5\n"
    report = workspace.report()
    assert (report.status, report.steps.count) == ("interrupted", 5)
    assert {x.name: x.calls for x in report.spans}["run_training_batch"] == 5


@pytest.mark.parametrize(
    ("form", "target"),
    [("in place", "script"), ("as a child", "script"), ("as a child", "stepwatch")],
)
def test_after_sigkill_all_but_the_last_second_is_there(workspace, form, target):
    loop = "for x in batches(25): train_on(x)\ntrain_on(next(iter(batches(1))))"
    process, pid = started(workspace, TINY_MODEL, loop, READY, "time.sleep(60)", form=form)
    time.sleep(1)
    assert_kept(workspace, "running", 26)
    os.kill(pid if target == "script" else process.pid, signal.SIGKILL)
    done = workspace.finish(process)
    assert done.returncode == -signal.SIGKILL
    assert ("killed" in done.stderr and "26 steps" in done.stderr) == (target == "script")
    wait_until(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie")
    assert_kept(workspace, "killed", 26)
    assert "wrote no closing record" in notes_of(workspace.report())


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGINT, "interrupted"), (signal.SIGTERM, "interrupted"), (signal.SIGKILL, "killed")],
)
def test_a_profile_block_and_signals(workspace, number, status):
    block = f"with stepwatch.profile('out'):\n train(); {READY}; time.sleep(60)"
    process = workspace.start(sys.executable, workspace.write(MARKED_STEPS, block))
    process.stdout.readline()
    time.sleep(1 if status == "killed" else 0)
    process.send_signal(number)
    assert workspace.finish(process).returncode == -number
    assert_kept(workspace, status)


def test_a_profiler_that_is_never_stopped_is_finished_at_exit(workspace):
    workspace.python(workspace.write(MARKED_STEPS, "stepwatch.profile('out').start(); train()"))
    assert_kept(workspace, "complete")


def test_a_deleted_folder_warns_once(workspace):
    script = """
    import shutil
    train(); time.sleep(0.8); shutil.rmtree("out")
    for _ in range(3):
        train(); time.sleep(0.6)
    print("finished")
    """
    done = workspace.run(workspace.write(MARKED_STEPS, script))
    assert done.stdout == "finished\n"
    assert done.stderr.count("warning") == 1
    assert "has been deleted" in done.stderr and "Traceback" not in done.stderr
    assert not workspace.out.exists()


def test_a_full_disk_warns_once_and_keeps_what_was_written(workspace):
    # A limit on file size makes the kernel refuse writes part-way, as a full disk does.
    script = """
    import resource
    train(); time.sleep(0.8)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
    for _ in range(3):
        train(100); time.sleep(0.6)
    print("finished")
    """
    done = workspace.run(workspace.write(MARKED_STEPS, script))
    assert done.stdout == "finished\n"
    assert done.stderr.count("warning") == 1
    report = stepwatch.load(workspace.out).report()
    assert 25 <= report.steps.count < 100
    assert report.status == "complete"
    assert "Recording stopped early" in notes_of(report)
