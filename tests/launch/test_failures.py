"""What a failed run's report says of its failure."""

import subprocess

import numpy as np
import pytest
from harness import HOSTILE, TINY_MODEL
from memory_parts import line_of
from rank_parts import LOOPBACK, RANK, torchrun

import stepwatch

LOOP = """
def fail(place):
    if (place, step) == (sys.argv[1], 7):
        raise ValueError(f"bad {place}")  # here
class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 20
    def __getitem__(self, index):
        global step
        step = index
        fail("data")
        return torch.ones(2, 4)
model.register_forward_hook(lambda *_: fail("forward"))
model.weight.register_hook(lambda _: fail("backward"))
optimizer.register_step_pre_hook(lambda *_: fail("optimizer"))
def main(workers=0):
    for x in torch.utils.data.DataLoader(Samples(), batch_size=None, num_workers=workers):
        train_on(x)
        fail("other")
step = 0
"""


def failure_of(workspace):
    failure = workspace.report().failure
    assert failure.where.line == line_of(workspace.folder / "train.py", "# here")
    return failure


@pytest.mark.parametrize("phase", ["data", "forward", "backward", "optimizer", "other"])
def test_the_exception_with_its_step_phase_and_line(workspace, phase):
    done = workspace.run(workspace.write(TINY_MODEL, LOOP, "main()"), phase, exit_code=1)
    failure = failure_of(workspace)
    assert (failure.type, failure.message) == ("ValueError", f"bad {phase}")
    assert (failure.rank, failure.step, failure.phase) == (0, 7, phase)
    assert f"failed (exit 1)\n\nFailed      ValueError: bad {phase}\n" in done.stderr


@pytest.mark.parametrize(
    "start",
    [
        "main(workers=1)",
        "try:\n    main()\nexcept Exception:\n    sys.exit(1)",  # as Hydra does
        "import multiprocessing as mp\n(child := mp.Process(target=main)).start()\nchild.join()\n"
        "sys.exit(child.exitcode)",
        "def run(rank):\n    main()\nif __name__ == '__main__':\n"
        "    torch.multiprocessing.spawn(run)",
    ],
)
def test_an_exception_that_is_passed_on_keeps_its_own_line(workspace, start):
    workspace.run(workspace.write(TINY_MODEL, LOOP, start), "data", exit_code=1)
    failure = failure_of(workspace)
    assert (failure.type, failure.step, failure.phase) == ("ValueError", 7, "data")
    assert failure.message.endswith("bad data") and "\n" not in failure.message


@pytest.mark.parametrize(
    ("ending", "exit_code", "kind"),
    [("sys.exit(3)", 3, "SystemExit"), ("os.kill(os.getpid(), signal.SIGSEGV)", -11, "SIGSEGV")],
)
def test_an_end_with_no_exception(workspace, ending, exit_code, kind):
    workspace.run(workspace.write(TINY_MODEL, LOOP, "main()", ending), "none", exit_code=exit_code)
    assert workspace.report().failure.type == kind


def test_an_exit_that_is_caught_is_no_failure(workspace):
    caught = """
    try:
        try:
            1 / 0
        except Exception:
            sys.exit(1)
    except SystemExit:
        main()
    sys.exit(2)
    """
    workspace.run(workspace.write(TINY_MODEL, LOOP, caught), "none", exit_code=2)
    assert workspace.report().failure.type == "SystemExit"


@pytest.mark.parametrize(
    ("fault", "kind"),
    [("raise KeyError('label')", "KeyError"), ("os.kill(os.getpid(), signal.SIGSEGV)", "SIGSEGV")],
)
def test_the_first_rank_to_fail_and_not_those_that_it_took_down(workspace, fault, kind):
    loop = f"""
    def at(place, step):
        time.sleep(0.01)
        if (rank, place, step) == (1, "data", 40):
            {fault}
    try:
        train(DDP(net), 100, at)
    finally:
        dist.destroy_process_group()
    """
    workspace.run(*torchrun(), workspace.write(RANK, loop), exit_code=1, **LOOPBACK)
    failure = workspace.report().failure
    assert (failure.type, failure.rank) == (kind, 1)


def test_secrets_stay_out_and_text_stays_text(tmp_path, monkeypatch, cli):
    monkeypatch.setenv("WANDB_API_KEY", "correct-horse")
    secrets = "correct-horse", "hunter22", "hf_" + "a" * 20, "s3cr3t"
    message = (
        f"401 for correct-horse at https://me:hunter22@example.org with {secrets[2]}, "
        f"password=s3cr3t \x1b[2J{HOSTILE}"
    )
    with pytest.raises(OSError), stepwatch.profile(tmp_path / "out", quiet=True):
        raise OSError(message)
    text = cli("report", tmp_path / "out", "--html", "page.html")
    page = (tmp_path / "page.html").read_text()
    stored = b"".join(each.read_bytes() for each in (tmp_path / "out").glob("rank-*"))
    assert "401 for ***" in text and "401 for ***" in page
    assert not [each for each in secrets if each.encode() in stored]
    assert "\x1b" not in text and HOSTILE not in page


def raised_in_a_finally_block():
    try:
        {}["label"]
    finally:
        raise OSError(28, "No space left on device")


def raise_this(error):
    raise error


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda: {}[np.int64(7)], repr(np.int64(7))),
        (
            lambda: raise_this(subprocess.CalledProcessError(1, ["login", "--token", "abc"])),
            "Command '['login', '--token', '***']' returned non-zero exit status 1.",
        ),
        (lambda: raise_this(RuntimeError(KeyError("label"))), "'label'"),
        (
            lambda: raise_this(ValueError("to avoid CUDA out of memory")),
            "to avoid CUDA out of memory",
        ),
        (
            raised_in_a_finally_block,
            "[Errno 28] No space left on device\nThat was while handling KeyError: 'label'",
        ),
    ],
)
def test_the_message(recorded, fail, message):
    with pytest.raises(Exception), recorded() as profiler:  # noqa: B017
        fail()
    report = profiler.report()
    assert report.failure.message == message and not report.findings
    assert report.verdict.startswith("The run failed.")


def test_no_code_of_the_exception_runs(tmp_path):
    calls = []

    class Loud(Exception):
        def __str__(self):
            calls.append("str")

        def __getattribute__(self, name):
            calls.append(name)
            return super().__getattribute__(name)

    profiler = stepwatch.profile(tmp_path / "out", quiet=True)
    try:
        with profiler:
            raise Loud("plain", Loud())
    except Loud:
        seen = [each for each in calls if each != "__class__"]
    assert not seen and profiler.report().failure.message == "plain"
