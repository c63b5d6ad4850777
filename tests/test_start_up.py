"""What each way of starting stepwatch may not load. Start-up time is mostly imports."""

import json
from pathlib import Path

import click
import pytest

from stepwatch.cli import main

LIBRARIES = ["torch", "numpy", "rich", "jinja2", "fsspec"]
READING = [f"stepwatch.{name}" for name in ("analysis", "loading", "render", "traces")]
WINDOWS = ["stepwatch.capture.controller", "stepwatch.instrument.torch.module_paths"]
# Also those that a script is likely to have its own of, which would take their place.
SLOW_STANDARD = ["ctypes", "gzip", "json", "pickle", "queue", "statistics"]
RECORDER = ["stepwatch.instrument.session", "stepwatch.record.collector", "psutil", "socket"]
NOT_FOR_RECORDING = [*LIBRARIES, *READING, *WINDOWS, *SLOW_STANDARD]


def command(*arguments):
    return f"from stepwatch.cli.main import main; sys.argv[1:] = {list(arguments)}; main()"


START_UPS = {
    "import": ("import stepwatch", [*NOT_FOR_RECORDING, *RECORDER, "msgspec"]),
    "lightning": ("import stepwatch.lightning", [*NOT_FOR_RECORDING, *RECORDER]),
    "unstarted": ("import stepwatch; stepwatch.profile()", [*NOT_FOR_RECORDING, *RECORDER]),
    "block": ("import stepwatch\nwith stepwatch.profile(quiet=True): pass", NOT_FOR_RECORDING),
    "help": (command("--help"), [*LIBRARIES, *READING, *RECORDER, "msgspec"]),
    "run": (command("run", "--help"), [*LIBRARIES, *READING[:2], *WINDOWS, *RECORDER[:2]]),
}


def listing(code):
    return (
        f"import sys\nbefore = set(sys.modules)\n{code}\nprint(list(sys.modules.keys() - before))"
    )


def loaded(done):
    names = json.loads(done.stdout.splitlines()[-1].replace("'", '"'))
    assert "stepwatch" in names
    return set(names)


@pytest.mark.parametrize("name", START_UPS)
def test_a_start_up_loads_only_what_it_needs(workspace, name):
    code, forbidden = START_UPS[name]
    assert not loaded(workspace.python(workspace.write(listing(code)))) & set(forbidden)


def test_a_process_that_joins_a_run_loads_only_the_recorder(workspace):
    names = loaded(workspace.run(workspace.write(listing("import stepwatch"))))
    assert "stepwatch.record.collector" in names
    assert not names & set(NOT_FOR_RECORDING)


def test_a_report_on_a_run_without_windows_loads_no_trace_reader_and_no_page(workspace):
    stored = Path(__file__).parent / "stored" / "format-1-early"
    names = loaded(workspace.python(workspace.write(listing(command("report", str(stored))))))
    assert "stepwatch.render.terminal.run" in names
    unneeded = ["stepwatch.traces.reader", "stepwatch.analysis.reports.one_trace", "jinja2"]
    assert not names & {*unneeded, "stepwatch.system.helper_processes", *RECORDER[:2], "torch"}


def test_the_list_of_commands_says_what_each_commands_own_help_does():
    context = click.Context(main.stepwatch)
    for name, summary in main._COMMANDS.items():
        assert main.stepwatch.get_command(context, name).help.splitlines()[0] == summary
