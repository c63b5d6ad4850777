"""A pytest plugin for the `process` mark, by which `make test-quick` leaves tests out."""

import os
import subprocess
import warnings

import pytest

FIXTURES_WITH_A_PROCESS = {"workspace", "browser"}

_starts = []


def pytest_configure():
    os.register_at_fork(before=lambda: _starts.append("fork"))
    start = subprocess.Popen._execute_child

    def noted(process, command, *arguments, **options):
        if command[0] != "git":  # which every recording asks for the commit, in milliseconds
            _starts.append("subprocess")
        return start(process, command, *arguments, **options)

    subprocess.Popen._execute_child = noted


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if FIXTURES_WITH_A_PROCESS.intersection(item.fixturenames):
            item.add_marker("process")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """Only a warning, since a library's first import can start one in whichever test is first."""
    if _starts and not item.get_closest_marker("process"):
        warnings.warn(f"{item.nodeid} starts a process, and needs the process mark", stacklevel=1)
    try:
        return (yield)
    finally:
        _starts.clear()
