"""Runs that releases have written. They are never recorded again, and every release opens them."""

import json

import pytest
from harness import STORED


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.glob("format-*/")))
def test_a_stored_run_opens_whole(cli, name):
    expected = json.loads((STORED / "expected.json").read_text())[name]
    report = json.loads(cli("report", STORED / name, "--json", "--html", "page.html"))
    for added in ("rollout", "environment"):
        expected["phases_us"].setdefault(added, 0)
    assert {
        "status": report["status"],
        "ranks": report["ranks"],
        "steps": [report["steps"][key] for key in ("count", "updates", "validation_batches")],
        "phases_us": {x: round(y["total_s"] * 1e6) for x, y in report["phases"].items()},
        "spans": {each["name"]: each["calls"] for each in report["spans"]},
        "finding": [report["findings"][0][key] for key in ("kind", "rank", "where")],
        "windows": report.get("windows", {}).get("captured", 0),
    } == expected
    assert "damaged" not in " ".join(report["notes"])
    assert "step 59" in cli("export", STORED / name, "--format", "chrome", "--out", "-")
