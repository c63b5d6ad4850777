"""Runs scripts with planted memory faults under stepwatch, and scores the holders that it names.

The scripts and their labels in memory/labels.json are model-labelled, and were written without
sight of stepwatch's rules or reports. Exits 0 if every target is met, and 1 if not.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from running import EMULATE, LIMIT_S, RunFailed, started

CASES = Path(__file__).absolute().parent / "memory"
KINDS = ("memory_growth", "out_of_memory")
QUICK = ("cycle_out_of_memory", "moving_average_graph", "first_epoch_cache")
QUICK += ("device_running_total_dies", "device_context_warmup")
TARGET = 0.9
MARK = "# leaks"


class Score(NamedTuple):
    is_faulty: bool
    has_alarm: bool
    has_holder: bool = False
    has_line: bool = False
    since_error: float | None = None  # as a share of the run's steps


def report_on(script: Path, label: dict[str, Any], folder: Path, is_twin: bool) -> dict[str, Any]:
    stepwatch = [sys.executable, "-m", "stepwatch"]
    command = [*stepwatch, "run", "--quiet", "--out", str(folder), str(script)]
    command = [*(EMULATE if "cuda" in label["folder"] else ()), *command, *["--fixed"] * is_twin]
    if not folder.exists():
        with started(folder.name, command, label["environment"], LIMIT_S) as job:
            try:
                job.has_ended()
            except RunFailed:
                if is_twin or not label.get("dies"):
                    raise
    done = subprocess.run([*stepwatch, "report", "--json", folder], capture_output=True, check=True)
    return json.loads(done.stdout)


def score(name: str, label: dict[str, Any], root: Path, is_twin: bool) -> Score:
    script, title = CASES / label["folder"] / f"{name}.py", name + "-fixed" * is_twin
    report = report_on(script, label, root / title, is_twin)
    top = next((each for each in report["findings"] if each["kind"] in KINDS), None)
    line = ((top or {}).get("where") or {}).get("line")
    said = f"{top['kind']} {top['holder']}, line {line}, since {top['since_step']}" if top else "-"
    if is_twin or "holders" not in label:
        print(f"{'MISS' if top else 'ok':4}  {title:38}  {said}", flush=True)
        return Score(False, bool(top))
    marked = [at for at, text in enumerate(script.read_text().splitlines(), 1) if MARK in text]
    is_right_kind = bool(top) and top["kind"] == KINDS[label["dies"]]
    has_holder = is_right_kind and top["holder"] in label["holders"]
    has_line = is_right_kind and line in marked
    mark = "ok" if has_holder and has_line else "off" if has_holder or has_line else "MISS"
    wanted = f"  (expected {label['holders'][0]}, line {marked})" * (mark != "ok")
    print(f"{mark:4}  {title:38}  {said}{wanted}", flush=True)
    since = top and top["since_step"]
    error = None if since is None else abs(since - label["since_step"]) / report["steps"]["count"]
    return Score(True, bool(top), has_holder, has_line, error)


def summarise(scores: list[Score]) -> bool:
    faults, healthy = ([x for x in scores if x.is_faulty == each] for each in (True, False))
    right = sum(each.has_holder or each.has_line for each in faults)
    alarms = sum(each.has_alarm for each in healthy)
    errors = [each.since_error for each in faults if each.since_error is not None]
    print(f"\nright holder or line: {right} of {len(faults)} (target {TARGET:.0%})")
    print(
        f"right holder: {sum(x.has_holder for x in faults)}; "
        f"line: {sum(x.has_line for x in faults)}"
    )
    print(f"largest error of since_step: {max(errors, default=0):.1%} of a run's steps")
    print(f"alarms in healthy runs and twins: {alarms} of {len(healthy)} (target 0)")
    return right >= TARGET * len(faults) and not alarms


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="cases to run (default: all)")
    parser.add_argument("--emulated", action="store_true", help="the cases on the emulated GPU")
    parser.add_argument("--quick", action="store_true", help="a few cases, with no twins")
    parser.add_argument("--no-twins", action="store_true", help="without the repaired twins")
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keep the runs here, and reuse any that it has"
    )
    args = parser.parse_args()
    labels = json.loads((CASES / "labels.json").read_text())
    labels = {x: each for x, each in labels.items() if ("cuda" in each["folder"]) == args.emulated}
    if unknown := set(args.names) - labels.keys():
        parser.error(f"no case named {', '.join(unknown)}; choose from {', '.join(labels)}")
    if args.emulated:
        print("All figures are from the emulated GPU.")
    with tempfile.TemporaryDirectory(prefix="stepwatch-memory-") as scratch:
        root, scores = (args.keep or Path(scratch)).absolute(), []
        for name in args.names or [each for each in labels if each in QUICK or not args.quick]:
            has_twin = "holders" in labels[name] and not (args.quick or args.no_twins)
            scores += [score(name, labels[name], root, x) for x in (False, True)[: 1 + has_twin]]
    return 0 if summarise(scores) else 1


if __name__ == "__main__":
    sys.exit(main())
