"""`stepwatch top`, and reading only what is new."""

import contextlib
import functools
import re
import signal
import termios

import pexpect
import psutil
import pyte
import pytest
from harness import STEPWATCH, TINY_MODEL, wait_until
from hypothesis import given, settings
from hypothesis import strategies as st
from shown_loops import ppo, serve, sweep
from simulated_ranks import write_job

import stepwatch
from stepwatch.loading.live import GrowingFiles, LiveReader
from stepwatch.store.folder import rank_files
from stepwatch.store.reader import read_run
from stepwatch.store.rows import BACKWARD, DATA

LIVE = r"""
def decode():
    time.sleep(0.02)
class Slow(torch.utils.data.IterableDataset):
    def __iter__(self):
        while not os.path.exists("stop"):
            decode()
            yield torch.ones(4)
for x in torch.utils.data.DataLoader(Slow()):
    train_on(x)
"""


class Terminal:
    def __init__(self, folder, rows=24):
        self.screen = pyte.Screen(80, rows)
        self._stream = pyte.ByteStream(self.screen)
        command = [*STEPWATCH[1:], "top", str(folder), "--interval", "0.2"]
        self.child = pexpect.spawn(
            STEPWATCH[0],
            command,
            dimensions=(rows, 80),
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            env={"TERM": "xterm", "LANG": "C.UTF-8"},
        )
        self.raw = b""

    def shows(self, pattern):
        with contextlib.suppress(pexpect.TIMEOUT, pexpect.EOF):
            while True:
                self.raw += (data := self.child.read_nonblocking(65536, 0.05))
                self._stream.feed(data)
        return re.search(pattern, "\n".join(self.screen.display), re.DOTALL)

    def has_left_it_as_it_was(self):
        wait_until(lambda: self.shows("") and not self.child.isalive())
        modes = termios.tcgetattr(self.child.child_fd)[3]
        assert modes & termios.ICANON and modes & termios.ECHO
        assert self.raw.count(b"\x1b[?1049l") == 1 and self.child.exitstatus == 0


def test_a_live_run_in_a_real_terminal(workspace):
    run = workspace.start_run(workspace.write(TINY_MODEL, LIVE), "\x1b]0;title\x07[red]")
    wait_until(lambda: (workspace.out / "stepwatch.json").exists())
    terminal = Terminal(workspace.out)
    view = (
        r"running.*Steps +(\d+) so far.*steps/s.*Slow input.*in decode.*data .*█.*Hottest.*q quits"
    )
    steps = int(wait_until(lambda: terminal.shows(view))[1])
    wait_until(lambda: (later := terminal.shows(view)) and int(later[1]) > steps)
    assert terminal.screen.title == "" and terminal.shows(r"\\x1b\]0;title\\x07\[red\]")
    terminal.child.setwinsize(9, 80)
    terminal.screen.resize(9, 80)
    wait_until(lambda: terminal.shows(r"^stepwatch.*Slow input.*q quits"))
    terminal.child.send("q")
    terminal.has_left_it_as_it_was()

    for leave in (lambda x: x.child.sendintr(), lambda x: (workspace.folder / "stop").touch()):
        terminal = Terminal(workspace.out, 40)
        wait_until(functools.partial(terminal.shows, "q quits"))
        leave(terminal)
        terminal.has_left_it_as_it_was()
    assert terminal.shows("complete") and workspace.finish(run).returncode == 0


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    def late(rank, work_ms):
        work_ms[1850:, BACKWARD] += 40 * (rank == 2)
        work_ms[:500, DATA] += 40 * (rank == 1)

    write_job(folder := tmp_path_factory.mktemp("job"), 3, 2000, late)
    return folder


def grow(job, folder, share):
    for rank, whole in enumerate(rank_files(job)):
        content = whole.read_bytes()
        with (folder / whole.name).open("ab") as file:
            file.write(content[file.tell() : round(len(content) * share ** (1 + rank / 9))])


@settings(max_examples=15)
@given(st.lists(st.floats(0, 1), max_size=5))
def test_however_the_files_grew_the_end_is_the_same(job, tmp_path_factory, shares):
    folder = tmp_path_factory.mktemp("growing")
    follower, watch = GrowingFiles(), LiveReader([folder], 30)
    for share in [*sorted(shares), 1]:
        grow(job, folder, share)
        list(follower.read_new(rank_files(folder)))
        if share > 0.01:
            live = watch.look()
    for ours, whole in zip(follower.processes, read_run(folder).processes, strict=True):
        assert (ours.threads, ours.packed_samples, ours.end) == (
            whole.threads,
            whole.packed_samples,
            whole.end,
        )
    (finding,) = live.report.findings
    assert (live.steps, live.slowest_ranks[0].rank, finding.rank) == (2000, 2, 2)
    assert "since step 1,850" in finding.evidence and 29 < live.report.loop_s < 31


def test_only_what_is_new_is_read(job, tmp_path):
    grow(job, tmp_path, 0.99)
    watch, before = LiveReader([tmp_path], 30), sum(x.stat().st_size for x in tmp_path.iterdir())
    watch.look()
    grow(job, tmp_path, 1)
    rank_files(tmp_path)[0].rename(rank_files(tmp_path)[0].with_suffix(".stopped.frames"))
    read_bytes = psutil.Process().io_counters().read_chars
    assert watch.look().steps == 2000
    assert psutil.Process().io_counters().read_chars - read_bytes < before / 10


def test_the_environments_rate(cli, clock, recorded):
    with recorded(sample_rate=0) as profiler:
        ppo(clock, environments=4)
    assert re.search(
        r"\nEnvironment 42\d steps/s, 4 environments at once\n", cli("top", profiler.out)
    )


def test_the_training_keeps_its_number_when_earlier_ones_are_dropped(cli, clock, recorded):
    with recorded(sample_rate=0) as profiler:
        sweep(clock, [40] * 4)
        stepwatch.instrument.session.write_now()
        live = LiveReader([profiler.out], 0.1).look()
        assert (live.training, len(live.report.trainings)) == (3, 1)
        text = cli("top", profiler.out, "--last", "0.1")
    assert "Training    Number 3 is in progress: median 17.0 ms, 5 parameters" in text
    assert "lr=0.04" in text and "Number 3 was the last" in cli("top", profiler.out)


def test_a_single_training_has_no_line(cli, exact_run):
    assert "\nTraining" not in cli("top", exact_run)


def test_requests(cli, clock, recorded):
    with recorded(sample_rate=0) as profiler:
        serve(clock)
    text = cli("top", profiler.out)
    assert "requests/s" in text and "Latency     p50 3.00 ms, p95 3.00 ms, p99" in text


def test_many_ranks_and_no_terminal(cli, tmp_path):
    write_job(tmp_path / "run", 20, 400, lambda rank, ms: ms.__imul__(1.5 if rank == 17 else 1))
    text = cli("top", "run")
    assert "20 ranks" in text and "straggler on rank 17" in text and "\x1b" not in text
    assert "holds runs" in cli("top", ".", "--once", exit_code=2)
