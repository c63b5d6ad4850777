"""`stepwatch report` on memory snapshots, and the other commands when they are given one."""

import json
import re
import shutil
from pathlib import Path

import fsspec
import msgspec
import pytest
from harness import HOSTILE
from rich.cells import cell_len
from snapshot_parts import EMULATED, Allocator, frame, saved
from trace_builder import small_gpu_trace

import stepwatch
from stepwatch.analysis.schema import snapshot as schema

MLP = EMULATED / "mlp_adam.pickle"


def test_json_is_typed_and_needs_no_torch_and_no_trace_reader(workspace):
    for name in ("torch", "numpy", "jinja2"):
        workspace.write("raise ImportError", name=f"{name}.py")
    done = workspace.stepwatch("report", str(MLP), "--json")
    assert (done.returncode, done.stderr) == (0, "")
    assert list(json.loads(done.stdout).items())[:2] == [("schema", 1), ("kind", "snapshot")]
    assert msgspec.json.decode(done.stdout, type=schema.SnapshotReport).devices[0].peak


def test_a_report_on_traces_loads_no_snapshot_reader(workspace):
    small_gpu_trace(0).save(workspace.folder / "trace.json")
    code = "import sys\nfrom stepwatch.cli.main import main\nmain()\nprint(list(sys.modules))"
    done = workspace.python(workspace.write(code), "report", "trace.json")
    modules = done.stdout.splitlines()[-1]
    assert "stepwatch.traces.reader" in modules and "snapshot" not in modules


@pytest.mark.parametrize("path", sorted(EMULATED.glob("*.pickle")), ids=lambda x: x.stem)
def test_the_text_starts_with_the_verdict_and_fits_80_columns(cli, path):
    lines = cli("report", path).splitlines()
    assert lines[2].startswith("Verdict     Device 0") and max(map(cell_len, lines)) == 80


def test_rows_limits_the_lines(cli):
    assert "... and 5 more, which --rows lists" in cli("report", MLP, "--rows", 2)
    assert len(json.loads(cli("report", MLP, "--rows", 2, "--json"))["devices"][0]["lines"]) == 2


def test_the_page_has_the_verdict_and_the_tables(cli):
    page = cli("report", EMULATED / "fragmented.pickle", "--html", "-")
    assert re.findall(r'data-nav="(\w+)"', page)[:5] == [
        *("Verdict", "Kinds", "Lines", "Segments", "Notes")
    ]
    assert "The cause is fragmentation" in page and "expandable_segments:True" in page


def test_users_names_stay_text(cli, tmp_path):
    allocator = Allocator()
    allocator.alloc(512, [frame(f"\x1b[2J[bold]\ud800{HOSTILE}", "/a/\u202e模型\n.py")])
    path = saved(tmp_path, allocator.snapshot())
    text = cli("report", path, "--html", "page.html")
    assert "\\x1b[2J[bold]" in text and max(map(cell_len, text.splitlines())) <= 80
    page = Path("page.html").read_text("utf-8")
    assert HOSTILE not in page and "&lt;img src=x" in page
    assert not re.search("[\x1b\u202e]", text + page + cli("report", path, "--json"))


def test_a_snapshot_is_found_by_its_content_in_a_folder_and_at_a_url(cli, tmp_path):
    (tmp_path / "dumps").mkdir()
    shutil.copy(MLP, tmp_path / "dumps" / "rank0.pickle")
    shutil.copy(MLP, tmp_path / "no_suffix")
    fsspec.filesystem("memory").pipe("/dumps/a.pkl", MLP.read_bytes())
    try:
        for place in ("dumps", "dumps/*.pickle", "no_suffix", "memory://dumps/a.pkl"):
            assert json.loads(cli("report", place, "--json"))["kind"] == "snapshot"
    finally:
        fsspec.filesystem("memory").rm("/dumps", recursive=True)


def test_a_snapshot_among_traces_is_left_out_with_a_note(cli, tmp_path):
    small_gpu_trace(0).save(tmp_path / "trace.json")
    report = json.loads(cli("report", "trace.json", MLP, "--json"))
    assert report["kind"] == "trace" and any(MLP.name in note for note in report["notes"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["report", MLP, "--by", "shape"], "--by is for operators"),
        (["report", MLP, "--sort", "calls"], "--sort is for operators"),
        (["report", MLP, "--stage", "fit"], "--stage needs a run folder"),
        (["report", MLP, EMULATED / "fragmented.pickle"], "one at a time"),
        (["report", "own.pickle", "--html", "own.pickle"], "would be lost"),
        (["report", "absent.pickle"], "does not exist"),
        (["compare", MLP, MLP], "read it with `stepwatch report`"),
        (["export", MLP, "--format", "csv", "--out", "-"], "read it with `stepwatch report`"),
    ],
)
def test_what_makes_no_sense_for_a_snapshot_is_explained(cli, arguments, message):
    shutil.copy(MLP, "own.pickle")
    assert message in cli(*arguments, exit_code=2)


@pytest.mark.parametrize("function", [stepwatch.load_trace, stepwatch.report_traces])
def test_the_functions_for_traces_point_to_the_command(function):
    with pytest.raises(ValueError, match="read it with `stepwatch report`"):
        function(MLP)


def test_the_manual_names_every_key():
    manual = (Path(__file__).parents[2] / "docs" / "snapshots.md").read_text()
    structs = [x for name, x in vars(schema).items() if name.startswith("Snapshot")]
    keys = {key for each in structs for key in each.__struct_fields__}
    assert len(structs) == 6 and not [key for key in keys if f'"{key}"' not in manual]
