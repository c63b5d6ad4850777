"""Jobs that stand still, and ranks that die."""

import threading

import pytest
import torch
from hang_parts import SCRIPT, check_hang, has_hang, kill_ranks, report_when
from loop_parts import Parts
from rank_parts import LEAVE, LOOPBACK, RANK, kinds, torchrun

from stepwatch.store.reader import read_run

BLOCKS = {
    "read_shard": "time.sleep(1000)",
    "hold_the_gil": "import ctypes; ctypes.PyDLL(None).sleep(1000)",
}


@pytest.mark.parametrize(("function", "ranks"), [("read_shard", 3), ("hold_the_gil", 2)])
def test_a_rank_that_blocks_is_named_while_the_job_hangs(workspace, function, ranks):
    script = f"""
    def {function}(place, step):
        time.sleep(0.03)
        if (place, step, rank) == ("data", 20, 1):
            {BLOCKS[function]}
    train(DDP(net, broadcast_buffers=False), 30, {function})
    """
    process = workspace.start_run(*torchrun(ranks), workspace.write(RANK, script), **LOOPBACK)
    report_when(workspace, lambda report: len(report.stalled) == 2)
    for _ in range(2):
        report = report_when(workspace, has_hang)
        hang = report.findings[0]
        assert (hang.rank, hang.where.function) == (1, function)
        waiting = "rank 0 waits" if ranks == 2 else "ranks 0 and 2 wait"
        assert f"{waiting} in the gradients' all-reduce" in hang.evidence
        assert sorted(each.ranks for each in report.stalled) == [[0, 2][: ranks - 1], [1]]
        if process.poll() is None:  # it was left running, and is named when it is dead too
            assert report.status == "running"
            kill_ranks(workspace, process)


def start_on_gloo(workspace, case):
    script = workspace.write(SCRIPT)
    return workspace.start_run(*torchrun(), script, "gloo", *case.split(), **LOOPBACK)


@pytest.mark.parametrize("case", ["uneven timeout", "validates buffers", "skip buffers", "extra"])
def test_ranks_that_parted_are_told_why_while_the_job_hangs_and_afterwards(workspace, case):
    process, fault = start_on_gloo(workspace, case), case.split()[0]
    check_hang(report_when(workspace, has_hang), fault)
    if "timeout" in case:
        assert "Timed out" in workspace.finish(process).stderr
    else:
        kill_ranks(workspace, process)
    check_hang(workspace.report(), fault)


def test_a_validation_on_one_rank_is_no_hang_even_after_uneven_batches_under_join(workspace):
    process = start_on_gloo(workspace, "uneven join validation")
    report = report_when(workspace, lambda report: len(report.stalled) == 2)
    kill_ranks(workspace, process)
    assert not has_hang(report) and "may well take long" in report.verdict


def test_counts_are_torchs_own_and_outlive_the_group_that_they_do_not_keep(workspace):
    script = """
    import weakref
    train(net, 3, lambda place, step: all_reduce(torch.ones(1)))
    group = weakref.ref(dist.group.WORLD)
    assert group()._get_sequence_number_for_group() == 9
    dist.barrier()
    dist.destroy_process_group()
    os._exit(group() is not None)
    """
    workspace.run(*torchrun(), workspace.write(RANK, script), **LOOPBACK)
    stored = [each.progress for each in read_run(workspace.out).processes if each.progress]
    assert [(x.collectives, x.passes, x.calls[-1].name) for x in stored] == [(10, 1, "barrier")] * 2


def test_a_rank_that_was_killed_is_named_afterwards(workspace):
    script = """
    def die(place, step):
        time.sleep(0.02)
        if (place, step, rank) == ("data", 25, 1):
            os.kill(os.getpid(), signal.SIGKILL)
    train(DDP(net), 50, die)
    """
    done = workspace.run(*torchrun(), workspace.write(RANK, script, LEAVE), exit_code=1, **LOOPBACK)
    assert kinds(workspace.report())[0] == ("hang", 1) and "Rank 1 went silent" in done.stderr


def test_a_fork_and_the_scripts_own_timer_are_left_alone(workspace):
    script = """
    import faulthandler
    train(net, 5, lambda *_: time.sleep(0.05))
    while sum(name.startswith("stacks-") for name in os.listdir("out")) < 2:
        time.sleep(0.05)  # the collector makes each rank's file in its own time
    if not os.fork():
        import ctypes  # gloo hangs in a fork that frees its group, with or without stepwatch
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dist.group.WORLD))
        sys.exit()
    os.wait()
    faulthandler.dump_traceback_later(1)
    time.sleep(2)
    """
    done = workspace.run(*torchrun(), workspace.write(RANK, script, "os._exit(0)"), **LOOPBACK)
    assert done.stderr.count("Timeout (0:00:01)") == 2 and not list(workspace.out.glob("stacks-*"))


SUSPENDED = """
import os, sys, time
from pathlib import Path
from stepwatch.record.lifecycle.frozen_stacks import FrozenStackDumper
dumper, file = FrozenStackDumper(), Path("stacks")
dumper.postpone(1), dumper.prepare(file, b"header")
while "<lambda>" not in [frame.f_code.co_name for frame in sys._current_frames().values()]:
    time.sleep(0.01)  # the watching thread needs the GIL to start
{}
print(file.read_text()[6:], end="")
"""


@pytest.mark.parametrize(
    ("pause", "is_dumped"),
    [
        ("os.system(f'kill -STOP {os.getpid()}; sleep 2; kill -CONT {os.getpid()}')", False),
        ("[time.sleep(0.01) for _ in range(200)]", False),
        ("import ctypes; ctypes.PyDLL(None).sleep(3)", True),
    ],
    ids=["suspended", "only the ticks stop", "frozen"],
)
def test_frames_are_read_without_the_gil_only_while_none_can_change(workspace, pause, is_dumped):
    done = workspace.python("-c", SUSPENDED.format(f"{pause}; time.sleep(0.3)"))
    assert (done.returncode, "most recent call first" in done.stdout) == (0, is_dumped), done.stderr


def looked_at_from(clock, profiler, work):
    """`work` is given a function that blocks until the report has been made."""
    blocked, release = threading.Event(), threading.Event()
    thread = threading.Thread(target=work, args=(lambda: (blocked.set(), release.wait()),))
    thread.start()
    try:
        blocked.wait()
        profiler.report()
        for _ in range(3):
            clock.tick(20_000)
            report = profiler.report()
        return report
    finally:
        release.set()
        thread.join()


@pytest.mark.parametrize("place", ["step", "validation", "checkpoint"])
def test_a_long_validation_or_checkpoint_is_no_hang(clock, recorded, tmp_path, place):
    class Slow:
        def __init__(self, block):
            self.block = block

        def __reduce__(self):
            self.block()
            return int, ()

    def work(block):
        for x in (parts := Parts(clock)).loader(12):
            parts.train_on(x)
        if place == "checkpoint":
            torch.save(Slow(block), tmp_path / "saved")
        else:
            parts.model.train(place == "step")
            block()
        parts.train_on(x)

    with recorded() as profiler:
        report = looked_at_from(clock, profiler, work)
        assert (("hang", None) in kinds(report)) == (place == "step")
        assert ("hang", None) not in kinds(profiler.report()), "it has gone on"


def test_a_pause_between_a_notebooks_cells_is_no_hang(clock, recorded):
    with recorded() as profiler:
        for x in (parts := Parts(clock)).loader(12):
            parts.train_on(x)
        for _ in range(4):
            assert ("hang", None) not in kinds(profiler.report())
            clock.tick(60_000)


@pytest.mark.parametrize(
    ("name", "is_hang"),
    [("run_evaluation", False), ("retrieval", True), ("train_and_evaluate", True)],
)
def test_only_a_name_that_says_so_excuses_a_standstill(clock, recorded, name, is_hang):
    def work(block):
        for x in (parts := Parts(clock)).loader(12):
            parts.train_on(x)
        block()

    work.__code__ = work.__code__.replace(co_name=name)
    with recorded() as profiler:
        assert (("hang", None) in kinds(looked_at_from(clock, profiler, work))) == is_hang


def test_a_slow_second_step_is_no_hang(clock, recorded):
    def work(block):
        parts = Parts(clock)
        batches = iter(parts.loader(2, data_ms=50_000))
        parts.train_on(next(batches))
        next(batches)
        block()

    with recorded() as profiler:
        assert ("hang", None) not in kinds(looked_at_from(clock, profiler, work))
