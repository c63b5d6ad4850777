"""Installs the last commit in each way that users do, into clean venvs outside the checkout.

Each reads a stored run and a trace with no torch, and then records real training.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_CHECKOUT = Path(__file__).resolve().parents[1]
_TRAINING = """
import time, torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def slow_collate(rows):
    time.sleep(0.02)
    return torch.stack(rows)
for x in torch.utils.data.DataLoader(torch.ones(120, 4), 2, collate_fn=slow_collate):
    model(x).sum().backward()
    optimizer.step()
"""


def _run(*command: str | Path, **variables: str) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done


def _venv(name: str) -> Path:
    _run(sys.executable, "-m", "venv", name)
    return Path(name, "bin").absolute()


def _check(name: str, requirement: str | Path, core: str, **build_variables: str) -> None:
    programs = _venv(name)
    _run(programs / "pip", "install", "--no-cache-dir", requirement, **build_variables)
    stepwatch, out = programs / "stepwatch", Path(name, "run")
    _run(programs / "python", "-c", "import importlib.util as x; assert not x.find_spec('torch')")

    stored = json.loads(_run(stepwatch, "report", "stored", "--json").stdout)
    assert stored["steps"]["count"] > 0

    said = _run(
        *(stepwatch, "run", "--out", out, "--operators", "train.py"),
        PYTHONPATH=os.path.abspath("libraries"),
    ).stderr
    assert "slow_collate" in said and "warning" not in said, said
    assert ("compiler" in said) == (core == "python"), said
    page = (out / "report.html").read_text()
    assert "slow_collate" in page and "uPlot" in page

    report = json.loads(_run(stepwatch, "report", out, "--json").stdout)
    assert (report["steps"]["count"], report["run"]["core"]) == (60, core)
    (trace,) = out.glob("windows/*.json")
    assert "aten::addmm" in _run(stepwatch, "report", trace, "--rows", "99").stdout
    print(f"{name}: ok, on the {core} core", flush=True)


def main() -> None:
    _run("git", "clone", _CHECKOUT, "clone")
    shutil.copytree(min(Path("clone/tests/stored").glob("format-1*/")), "stored")
    Path("train.py").write_text(_TRAINING)
    tools = _venv("tools")
    _run(tools / "pip", "install", "build", "cibuildwheel")
    _run(tools / "pip", "install", "-c", "clone/constraints.txt", "--target", "libraries", "torch")
    for platform in ("linux", "macos", "windows"):
        options = ("--print-build-identifiers", "--platform", platform, "--archs", "all")
        assert "cp310" in _run(tools / "cibuildwheel", *options, "clone").stdout
    _run(tools / "python", "-m", "build", "--outdir", "dist", "clone")
    (wheel,), (sdist,) = Path("dist").glob("*-abi3-*.whl"), Path("dist").glob("*.tar.gz")

    _check("wheel", wheel, "c", CC="false")
    _check("sdist", sdist, "c")
    _check("git", f"git+{_CHECKOUT.as_uri()}", "c")
    _check("no-compiler", sdist, "python", CC="/absent/cc")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main()
