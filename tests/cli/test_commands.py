import json
import os
import subprocess

import pytest

from stepwatch.store.rows import PHASES

STEPS = "import stepwatch\nfor _ in range(3):\n with stepwatch.span('a'): stepwatch.step()"
STARTS = "open('started', 'w')"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run", "nothing to run"),
        ("run --", "nothing to run"),
        ("run missing.py", "there is no script missing.py"),
        ("run sh -c true", "put `--` first"),
        ("run -m missing", "there is no module missing"),
        ("run -m json.missing", "there is no module json.missing"),
        ("run -m json.too", "there is no module json.too"),
        ("run -m xml", "there is no module xml"),
        ("run -- python3 -u missing.py", "there is no script missing.py"),
        ("run /bin/true", "is not a Python script"),
        ("run --out --quiet train.py", "looks like an option"),
        ("report ~nobody-at-all/x", "does not exist"),
        ("run -- missing-command", "was not found"),
        ("run -- ./garbage", "can't start ./garbage"),
        ("run --outt x train.py", "No such option"),
        ("run --out", "requires an argument"),
        ("run --out train.py train.py", "it is a file"),
        ("run --out train.py/x train.py", "Not a directory"),
        ("run --out /proc/x train.py", "can't record into /proc/x"),
        ("run --out nosuch://bucket/x train.py", "can't write to nosuch://bucket/x"),
        ("run --out= train.py", "a local folder"),
        ("report .", "neither a stepwatch run nor a torch.profiler trace"),
        ("report missing", "does not exist"),
        ("report train.py --json", "is text that is no JSON"),
        ("report", "Missing argument"),
        ("rnu", "No such command"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2_before_training(workspace, arguments, message):
    workspace.write(STARTS)
    (workspace.folder / workspace.write("\0", name="garbage")).chmod(0o755)
    done = workspace.stepwatch(*arguments.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr
    assert {path.name for path in workspace.folder.rglob("*") if path.is_file()} == {
        "train.py",
        "garbage",
    }


def test_a_finished_run_is_never_overwritten(workspace):
    workspace.run(workspace.write(STEPS))
    before = {file: file.read_bytes() for file in workspace.out.iterdir()}
    assert "already holds a run" in workspace.run("train.py", exit_code=2).stderr
    assert {file: file.read_bytes() for file in workspace.out.iterdir()} == before


def test_the_default_folder_and_the_pointer_to_it(workspace):
    done = workspace.stepwatch("run", workspace.write(STEPS))
    (folder,) = (workspace.folder / "stepwatch-runs").iterdir()
    assert f"stepwatch-runs/{folder.name}" in done.stderr
    again, page = workspace.stepwatch("report", str(folder)).stdout, f"{folder.name}/report.html"
    assert done.stderr == f"\n{again}Page        stepwatch-runs/{page}\n"
    assert folder.name in workspace.stepwatch("report", "stepwatch-runs").stderr


def test_quiet(workspace):
    assert workspace.run("--quiet", workspace.write(STEPS)).stderr == ""


@pytest.mark.parametrize("script", [STEPS, "pass"])
def test_json_has_the_promised_keys(workspace, script):
    workspace.run(workspace.write(script))
    done = workspace.stepwatch("report", "out", "--json")
    report = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (done.returncode, done.stderr) == (0, "")
    assert report == workspace.report().to_dict()
    assert [report[key] for key in ("schema", "kind", "status", "ranks")] == [
        1,
        "run",
        "complete",
        1,
    ]
    assert report["startup_s"] > 0 and report["findings"] == []
    assert {"count", "updates", "median_s", "p95_s"} <= set(report["steps"])
    assert set(report["phases"]) == set(PHASES)
    assert all({"total_s", "share", "device_s"} <= set(x) for x in report["phases"].values())
    assert all({"name", "calls", "total_s", "self_s"} <= set(span) for span in report["spans"])


def test_the_folder_describes_the_run_and_holds_no_secret(workspace):
    git = ["git", "-C", workspace.folder, "-c", "user.name=a", "-c", "user.email=a@example.org"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    subprocess.run([*git, "commit", "--quiet", "--allow-empty", "--message", "a"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    arguments = ["--lr", "0.1", "--hf-token", "hunter2", os.fsdecode(b"caf\xe9")]
    script = workspace.write(STEPS, "import sys; assert 'hunter2' in sys.argv")
    done = workspace.run(script, *arguments, OMP_NUM_THREADS="1", MY_SETTING="hunter2")
    run = workspace.report().run
    assert run.command[1:] == ["train.py", "--lr", "0.1", "--hf-token", "***", "caf\\udce9"]
    assert (run.git_commit, run.host) == (commit, os.uname().nodename)
    assert run.environment["OMP_NUM_THREADS"] == "1"
    assert {"python", "stepwatch"} <= set(run.versions)
    stored = b"".join(file.read_bytes() for file in workspace.out.iterdir())
    assert b"hunter2" not in stored and "hunter2" not in done.stderr
