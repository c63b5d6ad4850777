"""Whatever goes wrong around it, real training ends as it would have, and its run opens."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
from harness import ROOT, TINY_MODEL, notes_of, wait_until

import stepwatch

CHECKS = ROOT / "checks"

# Importing torch is most of a process's time, so each case is a fork of one that has done so.
CASES = """
import asyncio, contextlib, cProfile, io, json, pdb, pickle, random, resource, shutil, threading
import traceback
from unittest import mock
import stepwatch

def train(steps=20, pause_s=0, each=int):
    for x in batches(steps):
        with stepwatch.span("work"):
            train_on(x)
        each()
        time.sleep(pause_s)

def flush():
    stepwatch.instrument.session.write_now()

def read_only():
    os.chmod(".", 0o777)
    train(), flush()
    for path in [*os.scandir("out"), "out"]:
        os.chmod(path, 0o555)
    if not os.geteuid():
        os.seteuid(65534)
    train(), flush()

def vanishing():
    train(), flush(), shutil.rmtree("out"), train()

def stalling():
    # Simulated. The loop makes more events than the log holds, and ends the stall itself.
    def stall(event, arguments):
        if event.startswith(("open", "os.")) and folder in str(arguments[0]):
            is_back.wait()
    folder, is_back = os.path.abspath("out"), threading.Event()
    train(), flush(), sys.addaudithook(stall)
    train(pause_s=0.1, each=lambda: [model.train() for _ in range(20_000)])
    is_back.set()

def forking():
    def fork():
        if not (pid := os.fork()):
            with stepwatch.span("child"):
                os._exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
    threading.Thread(target=lambda: [flush() for _ in range(200)]).start()
    train(40, each=fork)

def own_handlers():
    seen = []
    for number in (signal.SIGALRM, signal.SIGPROF, signal.SIGUSR1, signal.SIGCHLD):
        signal.signal(number, lambda number, frame: seen.append(number))
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    train(40, 0.002, lambda: os.kill(os.getpid(), signal.SIGUSR1))
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert seen.count(signal.SIGUSR1) == 40 and signal.SIGALRM in seen

def handlers_that_raise():
    raised = caught = 0
    def time_out(number, frame):
        nonlocal raised
        if "stepwatch" + os.sep in frame.f_code.co_filename and frame.f_code.co_name == "note":
            raised += 1
            raise TimeoutError
    signal.signal(signal.SIGALRM, time_out)
    signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
    while raised < 5:
        try:
            iter(batches(1))
        except TimeoutError:
            caught += 1
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert caught == raised
    train(40)

def moving_and_closing():
    train(), os.chdir("/"), sys.stdout.close(), os.closerange(0, 2), os.closerange(3, 256), train()

def threads():
    def busy():
        while not done.is_set():
            with stepwatch.span("beside"):
                time.sleep(0.0001)
    done, others = threading.Event(), [threading.Thread(target=busy) for _ in range(30)]
    [each.start() for each in others]
    trainer = threading.Thread(target=train, args=(40,))
    trainer.start(), trainer.join(), done.set(), [each.join() for each in others]

def in_asyncio():
    async def beside():
        with stepwatch.span("beside"):
            await asyncio.sleep(0.001)
    async def main():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, int)
        for x in batches(40):
            task = asyncio.create_task(beside())
            await asyncio.sleep(0)
            train_on(x)
            await task
    asyncio.run(main())

def under_pdb():
    said = io.StringIO()
    place = f"{__file__}:{train_on.__code__.co_firstlineno + 1}"
    commands = "step\\n" * 400 + f"tbreak {place}\\ncontinue\\nwhere\\ncontinue\\n"
    pdb.Pdb(stdin=io.StringIO(commands), stdout=said, nosigint=True).runcall(train, 40)
    assert "train_on()" in said.getvalue()

def under_coverage():
    import coverage
    measuring = coverage.Coverage(data_file=None, include=[__file__])
    measuring.start(), train(40), measuring.stop()
    assert train.__code__.co_firstlineno + 3 in measuring.get_data().lines(__file__)

def under_own_profilers():
    with cProfile.Profile() as functions, torch.profiler.profile() as operators:
        train(40)
    assert any(getattr(x.code, "co_name", "") == "train_on" for x in functions.getstats())
    assert [x.count for x in operators.key_averages() if x.key == "aten::addmm"] == [40]

def jumping_clock():
    real, jumps = time.time, iter([86400 * 400, -86400 * 4000, 3600, -3600] * 10)
    def jump(by=None):
        time.time = lambda by=next(jumps): real() + by
    train(40, 0.03, jump)

def many_names():
    names = iter(range(100_000))
    def name_some():
        for _ in range(2500):
            with stepwatch.span(f"name {next(names)}"):
                pass
    train(40, each=name_some)

def deep_nesting():
    with contextlib.ExitStack() as spans:
        for depth in range(10_000):
            spans.enter_context(stepwatch.span(f"depth {depth % 5000}"))
        train(40)

@contextlib.contextmanager
def no_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)

def no_descriptors_at_first():
    with torch.profiler.record_function("has torch import what it does at a first step"):
        pass
    with no_descriptors():
        train(20, 0.05)
    train(20)

def no_descriptors_later():
    train(10), flush()
    with no_descriptors():
        train(20, 0.05)
    train(10)

def no_descriptors_in_a_child():
    if not (pid := os.fork()):
        with no_descriptors():
            for _ in range(10):
                with stepwatch.span("child"):
                    time.sleep(0.05)
        os._exit(0)
    os.waitpid(pid, 0), train(40)

def mocked_clock():
    names = ("monotonic", "monotonic_ns", "perf_counter", "thread_time_ns", "time", "sleep")
    mocks, sleep = {name: mock.Mock(return_value=1) for name in names}, time.sleep
    train(20)
    with mock.patch.multiple(time, **mocks):
        sleep(1)
    assert not any(each.called for each in mocks.values())
    train(20)

def counting_lengths():
    class Counted(list):
        __len__ = mock.Mock(return_value=40)
    sampler = torch.utils.data.BatchSampler(Counted(range(40)), 1, drop_last=False)
    for x in torch.utils.data.DataLoader(torch.ones(40, 2, 4), batch_sampler=sampler):
        train_on(x[0])
    assert not Counted.__len__.called and pickle.loads(pickle.dumps(os._exit)) is os._exit

def undisturbed():
    train(40)

def in_a_fork(name, work):
    if pid := os.fork():
        return pid
    try:
        os.mkdir(name), os.chdir(name)
        os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT), 2)
        result = os.path.abspath("result")
        signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(150)
        with stepwatch.profile("out", quiet=True, functions="work", sample_rate=500):
            work()
        os.seteuid(os.getuid())
        with open(result, "w") as file:
            json.dump(model.weight.tolist(), file)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)

def batches(count, data=torch.ones(2, 4)):
    return torch.utils.data.DataLoader([data] * count, batch_size=None)
"""
AS_IT_WOULD_HAVE = {
    # With the steps that are kept, and the warning.
    "read_only": (20, "Permission denied"),
    "vanishing": (None, "has been deleted"),
    **dict.fromkeys(["stalling", "forking", "own_handlers", "moving_and_closing"], (40, "")),
    **dict.fromkeys(["threads", "in_asyncio", "under_pdb", "under_coverage"], (40, "")),
    **dict.fromkeys(["under_own_profilers", "jumping_clock", "many_names"], (40, "")),
    **dict.fromkeys(["deep_nesting", "handlers_that_raise", "mocked_clock"], (40, "")),
    **dict.fromkeys(["no_descriptors_at_first", "no_descriptors_later"], (40, "")),
    **dict.fromkeys(["no_descriptors_in_a_child", "counting_lengths"], (40, "")),
}


def run_script(folder, source, *arguments):
    (folder / "cases.py").write_text(TINY_MODEL + CASES + source)
    command = [sys.executable, "cases.py", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.process
def test_training_ends_as_it_would_have(tmp_path, subtests):
    source = """
import stepwatch.instrument.session
for name in sys.argv[1:]:
    os.waitpid(in_a_fork(name, globals()[name]), 0)
"""
    run_script(tmp_path, source, "undisturbed", *AS_IT_WOULD_HAVE)
    weights = (tmp_path / "undisturbed/result").read_text()
    for case, (steps, warning) in AS_IT_WOULD_HAVE.items():
        with subtests.test(case):
            said = (tmp_path / case / "stderr").read_text()
            assert "Traceback" not in said and warning in said, said
            assert said.count("stepwatch: warning") == bool(warning), said
            assert (tmp_path / case / "result").read_text() == weights
            if steps:
                report = stepwatch.load(tmp_path / case / "out").report()
                assert (report.steps.count, "switched off" in notes_of(report)) == (steps, False)
                assert 0 < report.loop_s < 150 and 0 <= report.startup_s < 150
                assert len(report.to_html()) < 5_000_000


@pytest.fixture
def mounted(tmp_path):
    """A real file system at `slow`, and the process that serves it."""
    (slow := tmp_path / "slow").mkdir()
    (tmp_path / "behind").mkdir()
    if not shutil.which("bindfs"):
        pytest.skip("needs bindfs")
    with subprocess.Popen(["bindfs", "-f", tmp_path / "behind", slow]) as server:
        wait_until(lambda: slow.is_mount() or server.poll() is not None)
        if not slow.is_mount():
            pytest.skip("FUSE can't be mounted here")
        yield server.pid
        server.send_signal(signal.SIGCONT)
        server.terminate()


def test_training_goes_on_while_a_real_file_system_stalls(workspace, mounted):
    """The loop itself ends the stall. `make faults` has it last 30 s."""
    source = f"""
    import stepwatch
    for step, x in enumerate(batches(100)):
        if step in (30, 90):
            os.kill({mounted}, signal.SIGSTOP if step == 30 else signal.SIGCONT)
        with stepwatch.span("work"):
            train_on(x)
        [model.train() for _ in range(6000 * (30 <= step < 90))]  # more than the log holds
        time.sleep({os.environ.get("STALL_S", 2)} / 60)
    """
    options = ["--functions", "work", "--schedule", "wait=38,warmup=1,active=1,repeat=2"]
    script = workspace.write(TINY_MODEL, source)
    command = ["run", "--out", "slow/out", *options, script]
    done = workspace.stepwatch(*command, RANK="0", WORLD_SIZE="2")
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    report = stepwatch.load(workspace.folder / "slow/out").report()
    assert (report.steps.count, report.windows.captured) == (100, 2)
    assert len(report.function_profiles) == 1 and "too fast" not in notes_of(report)


@pytest.mark.process
def test_sigkill_at_fifty_random_moments_loses_nothing_that_was_written(tmp_path):
    """Each step leaves a dot in a file, and each finished write a bar."""
    source = """
import stepwatch.instrument.session
def forever():
    def mark():
        marks.write(b".")
        if marks.tell() % 10 == 0:
            flush(), marks.write(b"|")
    with open("marks", "wb", 0) as marks:
        train(10**6, 0.005, mark)
def size(path):
    return os.path.getsize(path) if os.path.exists(path) else 0
draw = random.Random(0)
for group in range(5):
    names = [f"run-{group}-{number}" for number in range(10)]
    due = {in_a_fork(name, forever): (name, 8 * index) for index, name in enumerate(names)}
    while due:
        time.sleep(draw.uniform(0, 0.02))
        for pid in [x for x, (name, marks) in due.items() if size(f"{name}/marks") >= marks]:
            os.kill(pid, signal.SIGKILL), os.waitpid(pid, 0), due.pop(pid)
"""
    run_script(tmp_path, source)
    trained = [each for each in tmp_path.glob("run-*/marks") if each.stat().st_size]
    assert len(trained) >= 45  # the first of each ten is killed as it starts
    for launch in {*tmp_path.glob("run-*/out/stepwatch.json")} | {
        each.with_name("out") / "stepwatch.json" for each in trained
    }:
        report, file = stepwatch.load(launch.parent).report(), launch.parents[1] / "marks"
        marks = file.read_text() if file.exists() else ""
        written, taken = marks.rpartition("|")[0].count("."), marks.count(".")
        assert report.status == "killed" and "damaged" not in notes_of(report)
        assert written <= report.steps.count <= taken + 1


def run_check(name, *arguments):
    done = subprocess.run(
        [sys.executable, CHECKS / name, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.process
def test_an_exception_in_some_of_our_functions():
    """`make faults` tries them all."""
    assert "12 functions tried" in run_check("inject.py", "--some", "12", "plain")


@pytest.mark.parametrize("reader", ["run", "trace"])
@pytest.mark.process
def test_a_little_fuzzing(reader):
    """`make fuzz` goes on for ten minutes."""
    assert "100 cases, 0 failures" in run_check("fuzz.py", reader, "--cases", "100")
