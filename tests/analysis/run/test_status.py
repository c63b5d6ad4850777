import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from stepwatch.analysis.run.status import run_status
from stepwatch.store import records
from stepwatch.store.liveness import this_process
from stepwatch.store.reader import StoredProcess, StoredRun

NOW = time.time()
ALIVE = this_process()
DEAD = replace(ALIVE, created_at=0.0)
DEAD_LAUNCHER = replace(ALIVE, created_at=1.0)
ELSEWHERE = replace(ALIVE, host="another node")


def rank(outcome=None, signal=None, where=DEAD, age_s=0):
    info = records.Process(where, 0, 0, 0.0, 0, "c", {})
    end = outcome and records.End(0, outcome)
    return StoredProcess(info, "file", NOW - age_s, signal=signal, end=end)


def launch(outcome=None, exit_code=None, owner=DEAD_LAUNCHER):
    end = outcome and records.LaunchEnd(0.0, outcome, exit_code)
    return records.Launch(1, 0.0, [], "", owner, {}, None, {}, False, end)


@pytest.mark.parametrize(
    ("started", "ranks", "status"),
    [
        (launch(owner=ALIVE), [], "running"),
        (launch(), [], "killed"),
        (launch(), [rank("complete")], "complete"),
        (launch("complete", 0), [rank(where=ALIVE)], "running"),
        (launch(owner=ELSEWHERE), [rank(where=ELSEWHERE)], "running"),
        (launch(owner=ELSEWHERE), [rank(where=ELSEWHERE, age_s=3600)], "killed"),
        (launch("failed", -11), [rank()], "killed"),
        # A launcher or a shell stands between us and the ranks.
        (launch("failed", 1), [rank("complete"), rank("interrupted", 15)], "failed"),
        (launch("failed", 1), [rank(), rank("interrupted", 15)], "killed"),
        (launch("failed", 137), [rank()], "killed"),
        (launch("failed", 143), [rank("interrupted", 15)], "interrupted"),
        (launch("complete", 0), [rank("failed")], "failed"),
        (launch("interrupted", 1), [rank("failed"), rank()], "interrupted"),
    ],
)
def test_status(monkeypatch, started, ranks, status):
    monkeypatch.setattr(time, "time", lambda: NOW)  # however long ago this file was collected
    assert run_status(StoredRun(Path(), [started], ranks, []), ranks) == status
