"""Fresh snapshots from torch's own allocator, against its own counts and the script's tensors."""

import gc
import json
import runpy
from pathlib import Path

import pytest
import torch

from stepwatch.loading.snapshots import report_on_snapshot_file
from stepwatch.loading.sources import find_files

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs the emulator")

SCRIPT = Path(__file__).parents[1] / "snapshots" / "record_snapshot.py"


@pytest.fixture
def recorded(tmp_path):
    def record(options):
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        path = tmp_path / "fresh.pickle"
        runpy.run_path(str(SCRIPT))["main"]([str(path), *options.split()])
        report = report_on_snapshot_file(*find_files([str(path)]))
        device, truth = report.devices[0], json.loads(path.with_suffix(".json").read_text())
        assert device.peak.allocated_bytes == truth["peak"] == torch.cuda.max_memory_allocated()
        assert device.max_reserved_bytes == truth["max_reserved"]
        return {each.kind: each.size_bytes for each in device.kinds}, truth

    return record


@pytest.mark.parametrize("optimizer", ["adam", "sgd", "momentum"])
@pytest.mark.parametrize("model", ["mlp", "transformer"])
@pytest.mark.parametrize(("mark", "held"), [("update", "gradients"), ("forward", "activations")])
def test_the_peak_and_its_kinds_are_exact(recorded, model, optimizer, mark, held):
    kinds, truth = recorded(f"--model {model} --optimizer {optimizer} --mark {mark}")
    for kind in ("parameters", "optimizer_state", held):
        assert kinds.get(kind, 0) == truth[kind]


def test_a_history_that_lost_its_start_is_exact(recorded):
    kinds, truth = recorded("--model transformer --mark update --steps 8 --max-entries 2500")
    assert kinds["gradients"] == truth["gradients"]


@pytest.mark.parametrize("setting", ["roundup_power2_divisions:4", "max_split_size_mb:21"])
def test_the_allocators_settings_are_followed(recorded, setting):
    torch._C._accelerator_setAllocatorSettings(setting)
    try:
        kinds, truth = recorded("--model transformer --batch 130 --mark forward")
    finally:
        torch._C._accelerator_setAllocatorSettings("")  # which restores the defaults
    assert kinds["parameters"] == truth["parameters"]
