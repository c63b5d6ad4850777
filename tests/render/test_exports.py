"""Each export, read back by a reader that is not ours."""

import gzip
import io
import json
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pandas
import pytest
from harness import HOSTILE, public_trace
from hypothesis import given
from hypothesis import strategies as st
from simulated_ranks import write_job
from trace_builder import Builder, small_gpu_trace
from window_parts import Trainer, plan

import stepwatch
from stepwatch.analysis.views.lanes import Group, Lane, Slice
from stepwatch.render.exports.chrome import chrome_trace
from stepwatch.render.exports.csv import as_csv

SPEEDSCOPE = Path(sys.prefix, "speedscope/node_modules/speedscope/dist/release")
needs_speedscope = pytest.mark.skipif(not SPEEDSCOPE.exists(), reason="`make test` installs it")


@pytest.fixture
def export(cli):
    return lambda path, kind, *more: cli("export", path, "--format", kind, "--out", "-", *more)


@pytest.fixture
def trace(tmp_path):
    built = small_gpu_trace()
    built.operator(f"=a;b\n{HOSTILE}\uffff", 200, 900)
    return built.save(tmp_path / "trace.json")


def slices(text, **wanted):
    events = json.loads(text)["traceEvents"]
    names = {(x["pid"], x["tid"]): x["args"]["name"] for x in events if x["name"].endswith("_name")}
    placed = (
        x | {"process": names[x["pid"], 0], "lane": names[x["pid"], x["tid"]]}
        for x in events
        if x["ph"] == "X"
    )
    return [each for each in placed if wanted.items() <= each.items()]


def folded(text):
    return {stack: int(us) for stack, _, us in (x.rpartition(" ") for x in text.splitlines())}


def test_a_runs_timeline(export, exact_run):
    text = export(exact_run, "chrome")
    steps = slices(text, cat="step")
    assert [(x["name"], x["dur"]) for x in steps[29:31]] == [("step 29", 18e3), ("step 30", 118e3)]
    assert sum(x["dur"] for x in slices(text, name="forward")) == 40 * 3e3 + 100e3
    (pause,) = slices(text, name="pause")
    assert (pause["ts"] - steps[30]["ts"], pause["dur"]) == (pytest.approx(7e3), 100e3)
    assert len(slices(text, name=HOSTILE)) == 40

    cut = export(exact_run, "chrome", "--steps", "3,29-30,38:39")
    assert [x["name"][5:] for x in slices(cut, cat="step")] == ["3", "29", "30", "38"]
    assert len(slices(cut, cat="span")) == 5


@pytest.mark.process
def test_windows_and_counters_lie_on_the_runs_clock(export, recorded):
    trainer = Trainer()
    with recorded(schedule=plan(wait=2, active=2)) as profiler:
        for x in trainer.batches(8):
            with stepwatch.span("work"):
                trainer.step(x)
    text = export(profiler.out, "chrome")
    ours, kinetos = (
        slices(text, name="work", cat="span"),
        slices(text, name="work", cat="user_annotation"),
    )
    assert (len(ours), len(kinetos)) == (8, 2)
    for own, theirs in zip(ours[3:5], kinetos, strict=True):  # which holds ours
        assert theirs["ts"] - 100 < own["ts"] < theirs["ts"] + theirs["dur"]
    assert '"name":"Memory: process (bytes)"' in text
    assert len(slices(export(profiler.out, "chrome", "--steps", "4"), name="aten::addmm")) == 2
    assert "forward;work;aten::linear" in export(profiler.out, "folded", "--stacks", "operators")


def test_hosts_whose_clocks_are_hours_apart_are_placed_by_their_steps(export, tmp_path):
    write_job(tmp_path / "run", 24, 50, lambda rank, work_ms: None)
    starts = [x["ts"] for x in slices(export("run", "chrome"), name="step 25")]
    assert len(starts) == 24 and max(starts) - min(starts) < 5000
    cut = slices(export("run", "chrome", "--ranks", "3,20-21", "--steps", "5"), cat="step")
    assert [x["process"] for x in cut] == [
        "rank 3 on node-0",
        "rank 20 on node-2",
        "rank 21 on node-2",
    ]


def test_traces_share_a_timeline_with_their_launches_linked(export, tmp_path):
    (tmp_path / "job").mkdir()
    for rank in range(2):
        built = Builder(rank, 2, clock_us=rank * 10**9)
        for step in range(3):
            built.step(step, 1000 * step, 1000 * step + 1000)
            built.kernel(1000 * step + 20, 1000 * step + 900, 1000 * step + 1100)
        built.save(tmp_path / "job" / f"{rank}.json")
    text = export("job", "chrome", "--steps", "1")
    first, second = slices(text, name="gemm")
    assert first["ts"] == second["ts"] and second["process"] == "rank 1: 1.json, device 0"
    links = Counter((x["id"], x["ph"]) for x in json.loads(text)["traceEvents"] if "id" in x)
    assert links == dict.fromkeys([(1, "s"), (1, "f"), (2, "s"), (2, "f")], 1)


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 20)), max_size=20))
def test_no_slice_is_lost_and_none_overlaps_another_in_part(ranges):
    given = sorted(
        (Slice("x", 1000 * a, 1000 * (a + b), "c") for a, b in ranges), key=lambda x: (x[1], -x[2])
    )
    found = slices("".join(chrome_trace([Group("g", 0, [Lane("l", given)])])))
    assert sorted((x["ts"], x["dur"]) for x in found) == sorted(ranges)
    for a in found:
        for b in (each for each in found if each["tid"] == a["tid"]):
            assert not a["ts"] < b["ts"] < a["ts"] + a["dur"] < b["ts"] + b["dur"]


def test_stacks_add_up_to_the_reports_figures(export, trace, tmp_path):
    write_job(tmp_path / "run", 1, 200, lambda rank, work_ms: None)
    by_phase = Counter()
    for stack, us in folded(export("run", "folded")).items():
        by_phase[stack.partition(";")[0]] += us / 1e6
    phases = stepwatch.load("run").report().phases
    assert by_phase == pytest.approx(
        {x: phases[x].total_s for x in phases if phases[x].total_s}, abs=1e-5
    )
    assert sum(folded(export("run", "folded", "--steps", "10-19")).values()) == pytest.approx(
        1e6, rel=0.05
    )
    assert folded(export(trace, "folded", "--stacks", "kernels")) == {
        "forward;größe {a},{b};aten::mm;gemm": 3 * 875
    }
    assert folded(export(trace, "folded"))[f"forward;=a,b {HOSTILE}\uffff"] == 700


def test_a_real_traces_kernels_are_all_in_its_stacks(export):
    (summary,) = stepwatch.report_traces(path := public_trace("h100-bert")).traces
    device_s = sum(each.total_s for each in (*summary.kernels, *summary.copies))
    found = folded(export(path, "folded", "--stacks", "kernels"))
    assert sum(found.values()) / 1e6 == pytest.approx(device_s, rel=0.02)


@needs_speedscope
def test_speedscope_files_follow_its_schema(export, trace, tmp_path):
    write_job(tmp_path / "run", 2, 50, lambda rank, work_ms: None)
    schema = json.loads((SPEEDSCOPE / "file-format-schema.json").read_text())
    for path, names in (("run", ["rank 0", "rank 1"]), (trace, ["rank 3: trace.json"])):
        jsonschema.validate(file := json.loads(export(path, "speedscope")), schema)
        assert [each["name"] for each in file["profiles"]] == names


@needs_speedscope
@pytest.mark.parametrize("kind", ["speedscope", "folded", "chrome"])
def test_speedscope_itself_reads_the_time_of_a_phase(cli, browser, exact_run, tmp_path, kind):
    write_job(tmp_path / "run", 1, 100, lambda rank, work_ms: None, noise=0)
    cli(
        "export",
        "run",
        "--format",
        kind,
        "--out",
        name := f"out.{'txt' if kind == 'folded' else 'json'}",
    )
    with browser.new_page() as page:
        page.route("http*://**", lambda route: route.abort())
        page.goto((SPEEDSCOPE / "index.html").as_uri())
        page.set_input_files("input[type=file]", tmp_path / name)
        page.click("text=Sandwich")
        if kind == "chrome":
            page.keyboard.press("n")  # from the lane of steps to that of phases
        row = page.locator("tr", has_text="backward").first.inner_text()
    assert ("5,500," if kind == "folded" else "5.50s") in row


def test_the_flame_graph_is_well_formed_and_names_stay_text(cli, opened, trace, tmp_path):
    cli("export", trace, "--format", "svg", "--out", "flame.svg")
    boxes = ElementTree.parse("flame.svg").findall("{*}g")
    widths = {x.findtext("{*}title"): float(x.find("{*}rect").get("width")) for x in boxes}
    share = widths[f"=a;b\\n{HOSTILE}\ufffd: 700 us, 71.1%"] / widths["all: 985 us, 100.0%"]
    assert share == pytest.approx(700 / 985, abs=0.001)
    assert opened(tmp_path / "flame.svg").locator("img, script").count() == 0


def test_csv_tables(export, exact_run, trace):
    def table(path, *options):
        return pandas.read_csv(io.StringIO(export(path, "csv", *options)))

    steps = table(exact_run)
    assert list(steps.step) == list(range(40)) and set(steps.samples) == {2}
    assert list(steps.loc[30, ["total_s", "data_s", "forward_s"]]) == [0.118, 0.007, 0.103]
    assert dict(table(exact_run, "--table", "spans")[["name", "calls"]].values) == {
        "pause": 1,
        HOSTILE: 40,
    }
    assert table(exact_run, "--table", "phases").share.sum() == pytest.approx(1)
    assert table(exact_run, "--table", "findings").kind[0] == "input"
    assert list(table(trace, "--steps", "1-").step) == [1, 2]
    assert f"'=a;b\\n{HOSTILE}\uffff" in list(table(trace, "--table", "operators").name)


@given(st.text("=+-@\t\r\n ;,\"'a＝", max_size=8))  # noqa: RUF001
def test_no_cell_is_a_formula_however_a_spreadsheet_splits(name):
    text = "".join(as_csv([[name, -1.5]]))
    assert text.endswith(",-1.5\r\n") and len(text.splitlines()) == 1
    cells = [text.removesuffix(",-1.5\r\n"), *text.removesuffix(",-1.5\r\n").split(";")]
    assert not any(cell.lstrip('" ').startswith(tuple("=+-@\t\r＝")) for cell in cells)  # noqa: RUF001


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format pdf", "is not one of 'chrome'"),
        ("--format chrome --steps 5-3", "--steps can't be '5-3'"),
        ("--format chrome --steps 40-", "It has 0 to 39"),
        ("--format csv --steps 99", "It has 0 to 39"),
        ("--format chrome --ranks 1", "none of the ranks 1. It has 0"),
        ("--format chrome --stage test", "has no stage 'test'"),
        ("--format chrome --table spans", "--table is for csv"),
        ("--format svg --stacks operators", "stepwatch run --operators"),
        ("--format csv --table kernels", "has no kernels"),
        ("--format csv --table spans --steps 1", "--steps cuts"),
    ],
)
def test_bad_input_leaves_an_earlier_file_alone(cli, exact_run, tmp_path, options, message):
    (tmp_path / "out").write_text("earlier")
    assert message in cli("export", exact_run, "--out", "out", *options.split(), exit_code=2)
    assert (tmp_path / "out").read_text() == "earlier" and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(("source", "rank"), [("exact_run", 0), ("trace", 3)])
def test_a_rank_that_is_not_there_gets_a_note(workspace, request, source, rank):
    path = request.getfixturevalue(source)
    done = workspace.stepwatch("export", path, "--format=chrome", "--ranks=0,3", "--out=-")
    assert done.returncode == 0 and f"Of the ranks 0,3, it has only {rank}." in done.stderr


def test_destinations(cli, export, trace, tmp_path):
    import fsspec

    for out in ("new/a.csv.gz", "memory://exports/a.csv"):
        cli("export", trace, "--format", "csv", "--out", out)
    with fsspec.open("memory://exports/a.csv") as file:
        assert file.read() == gzip.decompress((tmp_path / "new/a.csv.gz").read_bytes())
    assert "would be lost" in cli(
        "export", trace, "--format", "chrome", "--out", trace, exit_code=2
    )
    assert "No space left" in cli(
        "export", trace, "--format", "csv", "--out", "/dev/full", exit_code=2
    )
