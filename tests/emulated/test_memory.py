"""Real processes run out of the emulated GPU's memory, which torch's own allocator manages."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs the emulator")

MODEL = """
import sys, torch
from torch import nn
def build(width=1024, layers=6):
    global model, optimizer
    blocks = [x for _ in range(layers) for x in (nn.Linear(width, width, device="cuda"), nn.GELU())]
    model = nn.Sequential(*blocks)
    optimizer = torch.optim.Adam(model.parameters())
def batch(rows):
    return torch.empty(rows, model[0].in_features, device="cuda")
def train_on(x):
    optimizer.zero_grad()
    output = model(x)
    output.square().mean().backward()
    optimizer.step()
    return output
"""


def run(tmp_path, loop, *arguments, gigabytes=2):
    """The report, and what the script printed."""
    (tmp_path / "train.py").write_text(MODEL + textwrap.dedent(loop))
    stepwatch, out = [sys.executable, "-m", "stepwatch"], tmp_path / os.urandom(4).hex()
    done = subprocess.run(
        [*stepwatch, "run", "--out", out, tmp_path / "train.py", *arguments],
        env=os.environ | {"EMULATED_GPU_GB": str(gigabytes)},
        capture_output=True,
        text=True,
    )
    assert "stepwatch: warning" not in done.stderr
    return json.loads(subprocess.check_output([*stepwatch, "report", "--json", out])), done.stdout


DEATHS = {
    "It was a leak": """
        build()
        kept = []
        for step in range(1000):
            kept.append(train_on(batch(4096)).detach())
    """,
    "one large batch: step 30": """
        build()
        for step in range(50):
            train_on(batch(100_000 if step == 30 else 1024))
    """,
    "even the first is too large": """
        build()
        train_on(batch(100_000))
    """,
    "It was fragmentation": """
        build()
        for step in range(50):
            train_on(batch(256))
            if step == 20:
                torch.empty(1_600_000_000, dtype=torch.uint8, device="cuda")
                pieces = [torch.empty(25_000_000, device="cuda") for _ in range(15)]
                del pieces[::2]
                torch.empty(600_000_000, dtype=torch.uint8, device="cuda")
    """,
    "It was validation": """
        build()
        for step in range(20):
            train_on(batch(1024))
        model.eval()
        losses = []
        for step in torch.utils.data.DataLoader(range(100)):
            losses.append(model(batch(1024)).mean())
    """,
    "a model that never fit: 671 MB of parameters": """
        build(4096, 10)
        train_on(batch(8))
    """,
    "while it was built or moved": "build(4096, 40)",
    "a model that never fit: 537 MB of parameters": """
        for layers in (1, 8):
            build(4096, layers)
            for step in range(10):
                train_on(batch(2))
    """,
    "set_per_process_memory_fraction": """
        torch.cuda.set_per_process_memory_fraction(0.25)
        build()
        train_on(batch(20_000))
    """,
}


@pytest.mark.parametrize("reason", DEATHS)
def test_the_reason_is_named(tmp_path, reason):
    report, _ = run(tmp_path, DEATHS[reason])
    (found,) = report["findings"]
    assert (report["failure"]["type"], found["kind"]) == ("OutOfMemoryError", "out_of_memory")
    assert reason in found["evidence"]
    holders = {"It was a leak": "kept", "It was validation": "losses"}
    assert found["holder"] == holders.get(reason)


def test_where_the_memory_goes_and_the_batch_that_fits(tmp_path):
    loop = """
    build()
    for step in range(12):
        train_on(batch(int(sys.argv[1])))
    print(torch.cuda.max_memory_allocated())
    """
    report, printed = run(tmp_path, loop, "4096")
    memory, weights = report["memory"], 6 * (1024 + 1) * 1024 * 4
    assert (memory["on"], memory["peak_bytes"]) == ("device", int(printed))
    assert (memory["parameter_bytes"], memory["gradient_bytes"]) == (weights, weights)
    assert (memory["optimizer_bytes"], memory["peak_phase"]) == (2 * weights, "backward")
    assert memory["activation_bytes"] == 13 * 4096 * 1024 * 4
    fitting = round(4096 * memory["batch_times"])
    assert run(tmp_path, loop, str(fitting))[0]["status"] == "complete"
    assert run(tmp_path, loop, str(round(fitting * 1.35)))[0]["status"] == "failed"


@pytest.mark.parametrize(("rows", "phase"), [(8, "optimizer"), (60_000, "validation")])
def test_the_phase_of_the_peak(tmp_path, rows, phase):
    loop = f"""
    build()
    for epoch in range(2):
        model.train()
        for step in range(10):
            train_on(batch(8))
        model.eval()
        with torch.no_grad():
            model(batch({rows}))
    """
    assert run(tmp_path, loop)[0]["memory"]["peak_phase"] == phase


def test_no_batch_is_suggested_from_a_first_step_that_is_unlike_the_others(tmp_path):
    loop = """
    build()
    for step in range(20):
        train_on(batch(64 if step < 5 else 16_000))
    """
    assert run(tmp_path, loop)[0]["memory"]["batch_times"] is None


def test_a_batch_size_finder_gets_its_memory_back(tmp_path):
    loop = """
    build()
    for rows in (64, 200_000, 100_000, 64, 50_000, 64):
        try:
            for step in range(2):
                train_on(batch(rows))
        except torch.OutOfMemoryError:
            pass
        optimizer.zero_grad()
        print(torch.cuda.memory_allocated())
    """
    report, printed = run(tmp_path, loop)
    assert len(set(printed.split())) == 1 and (report["status"], report["failure"]) == (
        "complete",
        None,
    )
