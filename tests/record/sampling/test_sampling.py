"""Stack sampling of real threads and processes. Bounds are wide, since samples are random."""

import os
import platform
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest
import torch
from harness import TINY_MODEL, notes_of

import stepwatch
from stepwatch.analysis.stacks import StackTree
from stepwatch.record.sampling.sample_rate import SampleRate
from stepwatch.store.reader import read_run
from stepwatch.store.rows import PHASES

pytestmark = pytest.mark.slow

WORKERS = """
import sys, time, torch
class Remote(torch.utils.data.Dataset):
    def __len__(self):
        return 60
    def __getitem__(self, index):
        return download(index)
def download(index):
    time.sleep(0.02)
    return torch.ones(4)
class Held(Remote):
    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.ones(4)
if __name__ == "__main__":
    torch.set_num_threads(1)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    options = {"num_workers": 1, "multiprocessing_context": sys.argv[1]}
    loader = torch.utils.data.DataLoader(Remote(), persistent_workers=len(sys.argv) > 2, **options)
    for epoch in range(2):
        for x in loader:
            model(x).sum().backward()
            optimizer.step()
    with torch.no_grad():
        for x in torch.utils.data.DataLoader(Held(), num_workers=1):
            model(x)
"""


def train(steps, before=lambda: None, after=lambda: None, on_loss=lambda loss: loss):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x in torch.utils.data.DataLoader(torch.ones(steps, 4)):
        before()
        on_loss(model(x).sum()).backward()
        optimizer.step()
        after()


def spin(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def nap(seconds):
    time.sleep(seconds)


def by_name(functions):
    return {each.function: each for each in reversed(functions)}


def test_functions_have_their_phase_line_and_state(recorded):
    with recorded(sample_rate=500) as profiler:
        train(100, before=lambda: spin(0.004), after=lambda: nap(0.004))
    found = by_name(profiler.report().functions)
    assert (found["spin"].phase, found["nap"].phase) == ("forward", "other")
    assert (found["nap"].file, found["nap"].line) == (__file__, nap.__code__.co_firstlineno + 1)
    assert found["spin"].blocked_share < 0.2 and found["nap"].blocked_share > 0.5


TWO_PLACES = """
for x in batches(120):
    time.sleep(0.015)
    loss = model(x).sum()
    loss.register_hook(lambda _: time.sleep(0.015))
    loss.backward()
    optimizer.step()
"""


def test_a_loop_whose_phases_are_each_at_one_place_gets_fewer_samples(workspace):
    """In a process of its own, since a thread that an earlier test left would raise the rate."""
    workspace.run(workspace.write(TINY_MODEL, TWO_PLACES))
    (process,) = read_run(workspace.out).processes
    weights_ms = process.samples["weight_ns"][process.samples["thread"] >= 0] / 1e6
    assert weights_ms[:10].min() == pytest.approx(8) and weights_ms[-10:].min() > 12


@pytest.mark.process
def test_a_thread_that_waits_for_a_core_is_not_blocked(recorded):
    cores = os.sched_getaffinity(0)
    rivals = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        for pid in (0, *(each.pid for each in rivals)):
            os.sched_setaffinity(pid, {min(cores)})
        with recorded(sample_rate=500) as profiler:
            train(30, before=lambda: spin(0.03))
    finally:
        os.sched_setaffinity(0, cores)
        for each in rivals:
            each.kill()
            each.wait()
    assert by_name(profiler.report().functions)["spin"].blocked_share < 0.25  # it has 2/3 to wait


def test_brief_python_code_is_not_booked_to_the_call_that_releases_the_gil(recorded):
    """A sampler that waits for the GIL would give the tensor operations all of it."""
    spent, matrix = [], torch.ones(96, 96)

    def work():
        for _ in range(300):
            start = time.perf_counter()
            spin(20e-6)
            spent.append(time.perf_counter() - start)
            matrix @ matrix @ matrix

    with recorded(sample_rate=1000) as profiler:
        train(80, after=work)
    found = by_name(profiler.report().functions)
    # A quarter of about 2,500 samples has a standard error of 3.5%, and `spent` holds the call too.
    assert found["spin"].total_s == pytest.approx(sum(spent), rel=0.2)


def test_a_call_that_keeps_the_gil_is_weighted_by_its_time(recorded):
    spent = []

    def add_up():
        start = time.perf_counter()
        sum(range(3_000_000))
        spent.append(time.perf_counter() - start)

    with recorded(sample_rate=200) as profiler:
        train(15, after=lambda: (add_up(), nap(0.05)))
    found = by_name(profiler.report().functions)
    assert found["add_up"].total_s == pytest.approx(sum(spent), rel=0.3)


def test_samples_have_their_thread_and_span(recorded):
    stop = threading.Event()
    helper = threading.Thread(target=stop.wait, name="uploader")
    with recorded(sample_rate=500) as profiler:
        helper.start()
        train(30, after=stepwatch.span("rest")(lambda: nap(0.005)))
        stop.set()
    (process,) = read_run(profiler.out).processes
    tree = StackTree(process.stacks)
    seen = Counter(
        (tree.names[x["thread_name"]], tree.names[x["span"]], stack.frames[-1].function.name)
        for x in process.samples
        if (stack := tree.stack(x["stack"])).frames
    )
    assert {(threading.current_thread().name, "rest", "nap"), ("uploader", "", "wait")} <= set(seen)
    strays = [n for (_, span, function), n in seen.items() if function == "nap" and span != "rest"]
    assert sum(strays) <= 1  # a span is read a microsecond after the frames


def test_work_on_autograds_own_threads_is_the_steps_backward(recorded):
    threads = set()

    class Nested(torch.autograd.Function):
        """Past a depth of 60, autograd hands a nested pass to a thread of its own."""

        @staticmethod
        def forward(ctx, x, depth):
            ctx.depth = depth
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            if ctx.depth:
                with torch.enable_grad():
                    Nested.apply(torch.ones((), requires_grad=True), ctx.depth - 1).backward()
            else:
                threads.add(threading.get_ident())
                nap(0.05)
            return gradient, None

    with recorded(sample_rate=300) as profiler:
        train(30, on_loss=lambda loss: Nested.apply(loss, 64))
    report = profiler.report()
    assert threading.get_ident() not in threads
    assert (report.functions[0].function, report.functions[0].phase) == ("nap", "backward")


@pytest.mark.parametrize(
    "arguments", [("fork",), ("fork", "kept"), ("spawn", "kept"), ("forkserver",)], ids="-".join
)
def test_workers_are_sampled_and_their_waiting_left_out(workspace, arguments):
    workspace.run(workspace.write(WORKERS), *arguments)
    report = workspace.report()
    hottest = report.worker_functions[0]
    assert (hottest.function, hottest.line) == ("download", 9)
    assert hottest.share > 0.8 and hottest.blocked_share > 0.5
    (finding,) = [each for each in report.findings if each.kind == "input"]
    assert finding.where.function == "download" and "num_workers=" in finding.advice
    assert "closing record" not in notes_of(report)


def test_workers_of_many_epochs_leave_few_files(workspace):
    loop = "for _ in range(60):\n    for x in batches(2, num_workers=1): train_on(x)"
    workspace.run(workspace.write(TINY_MODEL, loop))
    assert 2 <= len(list(workspace.out.glob("*.frames"))) <= 18


LATER_EPOCHS = """
import time
class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 3
    def __getitem__(self, index):
        time.sleep(0.11)
        return next(iter(batches(1)))
class Quick(list):
    pass
def epoch(dataset):
    options = {"num_workers": 1, "batch_size": None, "multiprocessing_context": "fork"}
    for x in torch.utils.data.DataLoader(dataset, **options):
        train_on(x)
for _ in range(7):
    epoch(Slow())
epoch(Quick(batches(1)))
"""


def test_later_workers_are_recorded_if_they_are_busy_or_have_a_new_dataset(workspace):
    workspace.run(workspace.write(TINY_MODEL, LATER_EPOCHS))
    workers = [each.worker for each in read_run(workspace.out).processes if each.worker]
    assert sorted(each.batches for each in workers) == [1] + [3] * 7
    assert all(each.is_start_sampled for each in workers if each.batches == 1)


def test_a_rate_of_0_takes_no_samples_in_any_process(workspace):
    workspace.run("--sample-rate", "0", workspace.write(WORKERS), "fork")
    assert not any(len(each.samples) for each in read_run(workspace.out).processes)
    report = workspace.report()
    assert (report.functions, report.worker_functions) == ([], [])
    assert (report.findings[0].kind, report.findings[0].where) == ("input", None)


def test_the_python_twin_samples_and_states_its_bias(workspace):
    workspace.run(workspace.write(WORKERS), "fork", STEPWATCH_CORE="python")
    report = workspace.report()
    assert report.findings[0].where.function == "download"
    assert report.worker_functions[0].blocked_share is None
    assert "wait for the GIL" in notes_of(report)


REFUSED = """
import ctypes, struct
PROCESS_VM_WRITEV, REFUSE, ALLOW = 311, 0x50001, 0x7FFF0000
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, PROCESS_VM_WRITEV), (6, 0, 0, REFUSE), (6, 0, 0, ALLOW)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in rules))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == 0  # no new privileges, and then the filter
assert prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(program)), 0, 0) == 0
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the call has another number")
def test_a_sandbox_that_refuses_the_reading_gets_samples_with_a_note(workspace):
    workspace.run(workspace.write(REFUSED, WORKERS), "fork")
    report = workspace.report()
    assert report.findings[0].where.function == "download"
    assert "wait for the GIL" in notes_of(report)


ENDS_AT_ONCE = """
import os, sys, time
def compute():
    end = time.thread_time() + 0.01
    while time.thread_time() < end:
        pass
for x in batches(30):
    compute()
    train_on(x)
if len(sys.argv) > 1:
    os.execv(sys.executable, [sys.executable, "-c", "import time; time.sleep(0.3); print('on')"])
"""


@pytest.mark.parametrize("arguments", [(), ("exec",)], ids=["exit", "exec"])
def test_the_last_samples_keep_their_frames_when_the_scripts_code_is_gone(workspace, arguments):
    done = workspace.run(workspace.write(TINY_MODEL, ENDS_AT_ONCE), *arguments)
    assert (done.stdout == "on\n") == bool(arguments)
    process = max(read_run(workspace.out).processes, key=lambda each: len(each.samples))
    stacks = map(StackTree(process.stacks).stack, process.samples["stack"])
    paths = [tuple(x.function.name for x in stack.own) for stack in stacks]
    assert paths.count(("<module>", "compute")) > 15 and ("compute",) not in paths


def test_a_fault_in_the_sampler_stops_only_sampling(recorded, monkeypatch, capfd):
    monkeypatch.setattr("stepwatch.record.sampling.stack_table.describe_function", lambda *_: 1 / 0)
    with recorded() as profiler:
        train(40, after=lambda: nap(0.01))
    assert profiler.report().steps.count == 40
    assert capfd.readouterr().err.count("stack sampling is switched off") == 1


@pytest.mark.parametrize("rate", ["-1", "nan", "inf", "5000", "often"])
def test_a_bad_rate_is_refused_before_training(workspace, rate):
    done = workspace.run("--sample-rate", rate, workspace.write("print('ran')"), exit_code=2)
    assert "rate" in done.stderr and not done.stdout and not workspace.out.exists()


def test_samples_keep_their_phase_while_the_collector_reads_earlier_ones(tmp_path, monkeypatch):
    reading, has_moved_on, judge = threading.Event(), threading.Event(), SampleRate.judge_need

    def slowly(*args, **kwargs):
        reading.set()
        has_moved_on.wait(30)
        judge(*args, **kwargs)

    def in_the_backward_pass(_):
        time.sleep(0.2)

    monkeypatch.setattr(SampleRate, "judge_need", slowly)
    has_moved_on.set()
    with stepwatch.profile(tmp_path, quiet=True, sample_rate=500):
        for is_watched in (False, True, False):
            loss = torch.ones(1, requires_grad=True).sum()
            if is_watched:
                loss.register_hook(in_the_backward_pass)
                reading.clear()
                has_moved_on.clear()
                assert reading.wait(30)
            loss.backward()
            has_moved_on.set()
            time.sleep(0.05)
    (process,) = read_run(tmp_path).processes
    tree = StackTree(process.stacks)
    phases = Counter(
        PHASES[each["phase"]]
        for each in process.samples
        if any(x.function.name == "in_the_backward_pass" for x in tree.stack(each["stack"]).frames)
    )
    assert phases["backward"] > 0.9 * phases.total() > 0
