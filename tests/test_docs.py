"""The commands and snippets in the README and the docs run, and their links lead somewhere."""

import gzip
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import lightning
import pytest
import torch
import transformers
import yaml
from harness import TINY_MODEL, wait_until
from markdown_it import MarkdownIt

import stepwatch

ROOT = Path(__file__).parents[1]
PAGES = {path: MarkdownIt().parse(path.read_text()) for path in ROOT.glob("docs/*.md")}
PAGES[ROOT / "README.md"] = MarkdownIt().parse((ROOT / "README.md").read_text())

# Free of torch, which would take most of each command's time to import.
TRAIN = """
import time, stepwatch
for _ in stepwatch.iterate(range(30)):
    with stepwatch.span("augment"), stepwatch.span("decode"):
        time.sleep(0.002)
    stepwatch.step()
"""
LIVE = """
for x in batches(1000):
    train_on(x)
    print(flush=True)
    time.sleep(0.05)
"""
# A cluster and a bucket become this machine and its disk.
LOCALLY = {
    "s3://bucket": "file://$PWD/bucket",
    "/shared/job": "$(mktemp -d -p .)",
    "--nnodes 4 ...": "--standalone",
    "--nproc-per-node 2": "--standalone --nproc-per-node=2",
    "--nproc-per-node 8": "--standalone --nproc-per-node=2",
    "srun ": "",
}


def blocks(language):
    return [
        (path.name, token.content)
        for path, tokens in sorted(PAGES.items())
        for token in tokens
        if (token.type, token.info) == ("fence", language)
    ]


@pytest.fixture
def named_files(workspace, monkeypatch):
    """All that the pages refer to, other than what their own commands make."""
    monkeypatch.chdir(workspace.folder)
    workspace.write(TRAIN)
    workspace.write(TRAIN, name="project/train.py")
    with torch.profiler.profile(record_shapes=True) as profiler:
        torch.ones(4, 4) @ torch.ones(4, 4)
    profiler.export_chrome_trace("trace.json")
    shutil.copy(ROOT / "tests/snapshots/emulated/mlp_adam.pickle", "snapshot.pickle")
    plain = Path("trace.json").read_bytes()
    for name in ("trace.json.gz", "traces/a.json", "logs/rank0.json", "bucket/job-7/a.json.gz"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(gzip.compress(plain) if name.endswith(".gz") else plain)


def test_the_commands_run(workspace, named_files, subtests):
    lines = [shlex.split(x, comments=True) for _, text in blocks("sh") for x in text.splitlines()]
    lines = [line for line in dict.fromkeys(map(" ".join, lines)) if not line.startswith("pip ")]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])

    def run(line):
        for there, here in LOCALLY.items():
            line = line.replace(there, here)
        done = workspace.finish(workspace.start("bash", "-c", line, PATH=path), stdin="")
        assert done.returncode == 0 and "stepwatch: warning" not in done.stderr, done.stderr

    def run_all(is_due):
        for line in [x for x in lines if is_due(x)]:
            lines.remove(line)
            with subtests.test(line):
                run(line)

    live = workspace.write(TINY_MODEL, LIVE, name="live.py")
    live = workspace.start(
        *shlex.split(f"{sys.executable} -m stepwatch run --out stepwatch-runs/NAME {live}")
    )
    run_all(lambda line: "stepwatch run" in line and "--out runs/" in line)
    for name in ("runs/faster", "RUN", "BEFORE", "AFTER", "node-0"):
        shutil.copytree("runs/baseline", name)
    os.mkdir("node-1")
    for file in Path("node-0").glob("*.frames"):
        file.rename(Path("node-1", file.name))
    wait_until(live.stdout.readline)
    run_all(lambda line: "stepwatch capture" in line)
    live.terminate(), workspace.finish(live)
    run_all(bool)


@pytest.mark.parametrize(("page", "source"), blocks("python"), ids=lambda x: x.split("\n")[0][:30])
def test_a_snippet_runs(named_files, page, source):
    names = {"stepwatch": stepwatch, "lightning": lightning, "transformers": transformers}
    exec(TINY_MODEL, names)
    loader, train_on = names["batches"](20), names["train_on"]
    names |= {"loader": loader, "source": loader, "read_shards": loader.__iter__, "batch": None}
    names |= {"train_step": train_on, "train": lambda: [train_on(x) for x in loader]}
    names |= {"augment": lambda x: x, "args": transformers.TrainingArguments("saved", use_cpu=True)}
    exec(source, names)
    if isinstance(profiler := names.get("profiler"), stepwatch.Profiler):
        assert profiler.report().steps.count == 20
    names.clear()  # or a callback, and with it its patches, would outlive the test


def test_the_yaml_builds_a_profiler(named_files):
    from jsonargparse import ArgumentParser

    ((_, text),) = blocks("yaml")
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--profiler", type=lightning.pytorch.profilers.Profiler)
    built = parser.instantiate(parser.parse_object(yaml.safe_load(text)["trainer"]))
    assert type(built.profiler).__name__ == "StepwatchProfiler"


def test_the_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = (page.parent / file).resolve() if file else page
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if target in PAGES else []
            anchors = {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles}
            if not target.exists() or anchor not in {"", *anchors}:
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken
