"""The harness that judges GPU runs must be able to fail them. These need no device."""

import shutil
import socket
import sys
import tarfile
from pathlib import Path

import pytest

import stepwatch

ROOT = Path(__file__).parents[2]
sys.path.extend([str(ROOT / "diagnosis"), str(ROOT / "checks")])
from cases import Case, Cause  # noqa: E402
from gpu_kineto import compare_with_window  # noqa: E402
from gpu_pack import pack  # noqa: E402
from scoring import Observation, Result, describe, summarise  # noqa: E402
from suites import EMULATED  # noqa: E402

STRAGGLER = Case("slow", Cause("straggler", rank=1), bound="device")


def finding(kind="straggler", rank=1, saving_share=0.4):
    return {"kind": kind, "rank": rank, "saving_share": saving_share, "where": None}


def report(loop_s=10.0, **changes):
    return {
        "loop_s": loop_s,
        "steps": {"count": 100},
        "bound": "device",
        "device_busy_share": 0.8,
        "phases": {"forward": {"device_s": loop_s}, "data": {"device_s": None}},
        "findings": [finding()],
    } | changes


def missed(result):
    return [figure.text for figure in summarise(EMULATED, [result]) if figure.met is False]


def with_twin(seen):
    return Result(EMULATED, STRAGGLER, [seen], [Observation(report(6.0, findings=[]), 0.8)])


def test_a_right_report_meets_every_target():
    result = with_twin(Observation(report(), 0.84))
    assert not missed(result)
    assert describe(result).startswith("ok")


@pytest.mark.parametrize(
    ("changes", "figure"),
    [
        ({"findings": [finding(kind="input")]}, "kind and rank"),
        ({"findings": [finding(rank=0)]}, "kind and rank"),
        ({"findings": [finding(saving_share=0.46)]}, "saving error"),
        ({"bound": "host"}, "bound"),
        ({"device_busy_share": 0.86}, "busy share"),
        ({"device_busy_share": None}, "busy share"),
        ({"phases": {"forward": {"device_s": 10.2}}}, "phases"),
    ],
)
def test_each_error_misses_its_own_target(changes, figure):
    [text] = missed(with_twin(Observation(report(**changes), 0.8)))
    assert text.startswith("emulated") and figure in text


@pytest.mark.parametrize(("said", "misses"), [(None, False), (0.5, True)])
def test_without_nvml_the_busy_share_may_be_null_but_not_wrong(said, misses):
    seen = Observation(report(device_busy_share=said), 0.8, may_lack_busy_share=True)
    assert bool(missed(with_twin(seen))) == misses


@pytest.mark.parametrize(("saving", "misses"), [(0.09, False), (0.1, True), (None, True)])
def test_a_healthy_run_may_have_only_small_findings(saving, misses):
    seen = Observation(report(findings=[finding("input", None, saving)]), 0.8)
    assert bool(missed(Result(EMULATED, Case("healthy"), [seen]))) == misses


@pytest.mark.parametrize(("said", "met"), [(0.8, True), (0.6, False), (0.9, False), (None, False)])
def test_kinetos_kernels_are_compared_without_copies_or_its_slowdown(said, met):
    device = {"busy_s": 0.27, "exposed_copy_s": 0.03, "span_s": 0.45}
    windowed = {"device": device, "windows": {"kept": [{"steps": 3}]}}
    assert compare_with_window(report(device_busy_share=said), windowed, True).met is met


def test_packed_runs_are_readable_and_name_no_place(tmp_path, monkeypatch):
    stored = ROOT / "tests" / "stored" / "format-1-ranks"
    shutil.copytree(stored, tmp_path / "made" / "job")
    monkeypatch.setattr(socket, "gethostname", lambda: "vm")
    archive = tmp_path / "runs.tar.gz"
    assert pack(tmp_path / "made", "at /tmp/job/train.py", archive, Path("/tmp/job")) == []
    with tarfile.open(archive) as tar:
        for member in (each for each in tar if each.isfile()):
            content = tar.extractfile(member).read()
            for secret in (b"/tmp/job", b'"vm"', b"\xa4host\xa2vm"):
                assert secret not in content, member.name
            (tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / member.name).write_bytes(content)
    before, after = (
        stepwatch.load(tmp_path / name / "job").report().to_dict() for name in ("made", "runs")
    )
    assert (before["run"]["host"], after["run"]["host"]) == ("vm", "host")
    assert after["phases"] == before["phases"]
    assert after["operators"] == before["operators"] != []
