"""`stepwatch report` on traces, and the Python API."""

import functools
import http.server
import json
import os
import subprocess
import sys
import threading
import zipfile

import fsspec
import pandas
import polars
import pytest
from harness import STEPWATCH, wait_until
from rich.cells import cell_len
from trace_builder import Builder, report_on, small_gpu_trace

import stepwatch
from stepwatch.analysis.trace.callers import own_place
from stepwatch.cli import progress
from stepwatch.loading import traces
from stepwatch.loading.sources import TraceFile
from stepwatch.system.helper_processes import HelperDied, map_in_processes


@pytest.fixture
def folder(workspace):
    (workspace.folder / "logs" / "inner").mkdir(parents=True)
    for rank, name in enumerate(["a.pt.trace.json", "b", "inner/c.json"]):
        small_gpu_trace(rank).save(workspace.folder / "logs" / name)
    return workspace.folder / "logs"


def ranks_in(*paths):
    return [each.rank for each in stepwatch.report_traces(*paths).traces]


def test_json_has_the_promised_keys_and_needs_no_torch(workspace, folder):
    workspace.write("raise ImportError", name="torch.py")
    done = workspace.stepwatch("report", "logs/b", "--json")
    report = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (done.returncode, done.stderr, report["schema"], report["kind"]) == (0, "", 1, "trace")
    (trace,) = report["traces"]
    assert [trace[key] for key in ("file", "rank", "events", "steps")] == ["logs/b", 1, 18, 3]
    assert [(x["name"], x["calls"], x["total_s"], x["self_s"]) for x in trace["operators"]] == [
        ("ProfilerStep*", 3, 0.003, 0.002715),
        ("größe {a},{b}", 3, 0.000285, 0.0002235),
        ("aten::mm", 3, 0.0000615, 0.0000585),
        ("cudaLaunchKernel", 3, 0.000003, 0.000003),
    ]


def test_splitting_sorting_and_cutting(workspace, folder):
    options = ["report", "logs/b", "--by", "shape", "--sort", "self_device_s", "--rows", "1"]
    (row,) = json.loads(workspace.stepwatch(*options, "--json").stdout)["traces"][0]["operators"]
    assert (row["name"], row["group"], row["flops"]) == ("aten::mm", "[[2, 3], [3, 4]]", 144)
    text = workspace.stepwatch(*options).stdout
    assert "\n  [[2, 3], [3, 4]]\n... and 3 more" in text


def test_files_folders_and_patterns(folder):
    assert ranks_in(folder) == ranks_in(folder, folder / "b") == [0, 1, 2]
    assert ranks_in(folder / "**" / "*.json") == [0, 2]
    assert ranks_in(folder / "inner", folder / "b") == [1, 2]


def test_urls(folder):
    memory = fsspec.filesystem("memory")
    memory.put(str(folder), "/traces", recursive=True)
    with zipfile.ZipFile(archive := folder.parent / "traces.zip", "w") as packed:
        packed.write(folder / "b", "job/b")
    try:
        assert ranks_in("memory://traces") == ranks_in(folder.as_uri()) == [0, 1, 2]
        assert ranks_in("memory://traces/*.json") == [0]
        assert ranks_in("memory://traces/b") == ranks_in(f"zip://job::{archive}") == [1]
    finally:
        memory.rm("/traces", recursive=True)


def test_a_signed_url_is_read_and_its_signature_not_shown(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/b"
            (trace,) = stepwatch.report_traces(f"{url}?signature=secret").traces
        finally:
            server.shutdown()
    assert (trace.file, trace.events) == (url, 18)


def test_a_pipe(folder):
    command = [*STEPWATCH, "report", "/dev/stdin", "--json"]
    done = subprocess.run(command, input=(folder / "b").read_bytes(), capture_output=True)
    assert json.loads(done.stdout)["traces"][0]["events"] == 18


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("empty.json", "empty.json is empty"),
        ("config.json --json", "config.json is JSON with no list of traceEvents"),
        ("weights.pt", "weights.pt is a binary file"),
        ("logs/b missing.json", "missing.json does not exist"),
        ("logs/*.gz", "logs/*.gz matches no files"),
        ("nonsense://x", "nonsense://x can't be read"),
        ("logs --sort speed", "'speed' is not one of"),
    ],
)
def test_bad_input_gets_one_line_and_exit_2(workspace, folder, arguments, message):
    for name, content in (("empty.json", b""), ("config.json", b"{}"), ("weights.pt", b"\x80\2\0")):
        (workspace.folder / name).write_bytes(content)
    done = workspace.stepwatch("report", *arguments.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


@pytest.mark.parametrize("processes", [1, 2])
def test_a_bad_file_does_not_stop_a_folder(folder, monkeypatch, processes):
    whole = stepwatch.report_traces(folder)
    (folder / "bad.json").write_text("")
    (folder / "README.md").write_text("# Traces")
    monkeypatch.setattr(traces, "_processes", lambda sources: processes)
    report = stepwatch.report_traces(folder)
    assert report.traces == whole.traces
    assert "bad.json is empty" in report.notes[0] and "README.md" in report.notes[1]


def pid_unless_fatal(item, on_progress):
    on_progress(item)
    return os.getpid() if item else os._exit(1)


@pytest.mark.process
def test_a_process_that_dies_costs_one_item(tmp_path, monkeypatch):
    import inspect

    (tmp_path / "fatal.py").write_text("import os\n" + inspect.getsource(pid_unless_fatal))
    monkeypatch.syspath_prepend(tmp_path)
    amounts = []
    results = list(
        map_in_processes(__import__("fatal").pid_unless_fatal, [1, 0, 2, 3], 2, amounts.append)
    )
    assert isinstance(results.pop(1), HelperDied) and sum(amounts) == 6
    assert all(isinstance(each, int) and each != os.getpid() for each in results)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_long_read_shows_progress(capfd, monkeypatch, is_terminal):
    monkeypatch.setattr(progress, "_LINE_EVERY_S", 0.05)
    monkeypatch.setattr(progress, "_BAR_AFTER_S", 0.05)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress.reading([TraceFile("trace.json", 4000)]) as advance:
        advance(1000)
        wait_until(
            lambda: ("25%" if is_terminal else "1.00 kB of 4.00 kB") in capfd.readouterr().err, 10
        )


@pytest.mark.parametrize("library", [pandas, polars])
@pytest.mark.parametrize("trace", [small_gpu_trace(), Builder()], ids=["gpu", "empty"])
def test_tables_are_columns_that_data_frames_accept(tmp_path, library, trace):
    opened = stepwatch.load_trace(trace.save(tmp_path / "trace.json"))
    rows = {"operators": 4, "kernels": 1, "steps": 3, "modules": 0}
    for name, count in (rows | {"host_events": 12, "device_events": 3}).items():
        assert len(library.DataFrame(getattr(opened, name)())) == count * bool(trace.events)
    for name, count in (rows | {"copies": 0, "collectives": 0, "rank_waits": 0}).items():
        assert len(library.DataFrame(opened.report().table(name))) == count * bool(trace.events)


def test_device_events_point_to_host_events(folder):
    trace = stepwatch.load_trace(folder / "b")
    host, device = trace.host_events(), trace.device_events()
    assert [host["name"][row] for row in device["operator"]] == ["aten::mm"] * 3
    assert device["start_ns"].tolist() == [25_125, 1_025_125, 2_025_125]
    assert trace.operators(sort_by="self_device_s", row_limit=1)["name"] == ["aten::mm"]


def test_misuse_raises_with_the_fix(folder):
    with pytest.raises(ValueError, match="names 3 files"):
        stepwatch.load_trace(folder)
    with pytest.raises(ValueError, match="one of name, shape"):
        stepwatch.load_trace(folder / "b").operators(by="size")
    with pytest.raises(ValueError, match="load_trace"):
        stepwatch.load(folder / "b")


def test_names_stay_text_within_80_columns(tmp_path):
    trace, name = small_gpu_trace(), "\x1b[2J[bold]\n漢字" * 20
    trace.operator(name, 200, 600)
    trace.kernel(210, 950, 960, name)
    trace.add("python_function", f"nn.Module: {name}", 190, 700)
    text = str(report_on(tmp_path, trace, small_gpu_trace(0), by="module"))
    assert "\x1b" not in text and text.count("\\x1b[2J[bold]\\n") >= 3
    assert max(map(cell_len, text.splitlines())) == 80


@pytest.mark.parametrize(
    "frame",
    [
        "triton/runtime/jit.py(726): run",
        "<string>(5): launcher",
        "/tmp/torchinductor_ann/ab/cab.py(90): call",
        f"/cache/ab/c{'ab2' * 17}.py(90): call",
    ],
)
def test_a_triton_launch_is_not_the_users_code(frame):
    assert own_place(frame) is None and own_place("/job/compiled.py(90): call")
