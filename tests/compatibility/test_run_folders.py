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


def test_a_stored_census_opens_whole(cli):
    report = json.loads(cli("report", STORED / "format-2-census", "--json"))
    model = report["model"]
    assert (model["parameters"], model["modules"][0]["path"]) == (146_964, "Sequential.1")
    assert model["flops_per_step"] == 3 * 2 * 8 * 256 * (256 * 512 + 512 * 20)
    assert "In loss_of (train_padded.py:16)" in " ".join(report["notes"])


def test_a_stored_death_opens_whole(cli):
    report = json.loads(cli("report", STORED / "format-2-memory", "--json"))
    failure, (death, copies) = report["failure"], report["findings"]
    assert (failure["type"], failure["step"], failure["where"]["line"]) == ("RuntimeError", 105, 32)
    assert (death["holder"], death["since_step"], copies["holder"]) == (
        "outputs",
        0,
        "Captions.rows",
    )
    assert "4.00 MB failed within the 1.68 GB limit" in death["evidence"]
    assert "were free" not in death["evidence"]  # the loader had ended by the time that was read
