"""How often `compare --fail-above 10%` fails on real runs, with and without a planted 25%."""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from processes import compile_our_source
from results import Result

PAIRS, STEPS, PLANTED = 20, 600, 0.25

# The regression computes until it has added its share to the time that the step took so far.
TRAINING = """
import sys, time, torch
sys.path.insert(0, {folder!r})
from small_transformer import LENGTH, WIDTH, trainer

def check_batch(x, seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        x[0, 0].isnan().any()

train_on, steps, share = trainer(2), int(sys.argv[1]), float(sys.argv[2])
loader = torch.utils.data.DataLoader(torch.randn(8 * steps, LENGTH, WIDTH), 8, shuffle=True)
began = time.perf_counter()
for x in loader:
    train_on(x)
    check_batch(x, share * (time.perf_counter() - began))
    began = time.perf_counter()
"""


def _python(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def record(scratch: Path) -> None:
    script = scratch / "train.py"
    script.write_text(TRAINING.format(folder=str(Path(__file__).parent)))
    for pair in range(PAIRS):
        for name, extra in (("same", 0), ("before", 0), ("slower", PLANTED)):
            out = scratch / f"{name}-{pair}"
            _python("-m", "stepwatch", "run", "--quiet", "--out", out, script, STEPS, extra)


def _compare(scratch: Path, name: str) -> Iterator[tuple[bool, dict]]:
    for pair in range(PAIRS):
        runs = scratch / f"before-{pair}", scratch / f"{name}-{pair}"
        done = _python("-m", "stepwatch", "compare", *runs, "--fail-above", "10%", "--json")
        assert done.returncode in (0, 1), done.stderr
        yield done.returncode == 1, json.loads(done.stdout)


def score(scratch: Path) -> Iterator[Result]:
    same, slower = (list(_compare(scratch, name)) for name in ("same", "slower"))
    alarms = sum(failed for failed, _ in same)
    named = sum("check_batch" in x["verdict"] for failed, x in slower if failed)
    yield Result("The same script: failures", f"{alarms} of {PAIRS}", "<= 1", alarms <= 1)
    yield Result("25% slower: fails and names it", f"{named} of {PAIRS}", ">= 19", named >= 19)
    for label, results in (("the same script", same), ("the slower one", slower)):
        for key in ("step", "quiet_step"):
            shares = sorted(each[key]["change_share"] for _, each in results)
            spread = f"{statistics.median(shares):+.0%} ({shares[0]:+.0%} to {shares[-1]:+.0%})"
            yield Result(f"  {label}, {key}: median, range", spread)
    for key in ("step", "quiet_step"):
        held = sum(x[key]["low_share"] <= 0 <= x[key]["high_share"] for _, x in same)
        yield Result(f"  the same script, {key}: 0 in interval", f"{held} of {PAIRS}")


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    compile_our_source()
    record(scratch)
    return score(scratch)
