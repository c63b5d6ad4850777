"""Runs training scripts with planted faults under stepwatch, and scores its findings.

Exits 0 if every target is met, 1 if one is missed or a script fails, and 2 on bad usage.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cases import CASES, HERE, Case
from scoring import Report, Result, describe, summarise

import stepwatch


class RunFailed(Exception):
    """A script did not run to its end, so there is nothing to score."""


@dataclass(frozen=True)
class Run:
    case: Case
    folder: Path
    twin: bool = False


def plan(case: Case, root: Path, repeats: int, twins: bool) -> list[Run]:
    """A case's runs. Fault and twin alternate, so that a drift in speed hits both alike."""
    runs = []
    for repeat in range(1, repeats + 1):
        runs.append(Run(case, root / f"{case.name}-{repeat}"))
        if twins and case.fault:
            runs.append(Run(case, root / f"{case.name}-fixed-{repeat}", twin=True))
    return runs


def kept_repeats(case: Case, root: Path) -> int:
    count = 0
    while (root / f"{case.name}-{count + 1}").is_dir():
        count += 1
    return count


def execute(run: Run) -> None:
    command = [sys.executable, "-m", "stepwatch", "run", "--quiet", "--out", str(run.folder)]
    env = dict(os.environ)
    if run.case.ranks > 1:
        # Left alone, torchrun and gloo both use the address that the host's name resolves to.
        # This keeps all traffic on loopback, though torchrun's stores listen on every interface.
        command += ["--", sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += ["--local-addr", "127.0.0.1", "--nproc-per-node", str(run.case.ranks)]
        env["GLOO_SOCKET_IFNAME"] = "lo"
    command += [str(run.case.script(HERE)), *run.case.arguments, *(["--fixed"] if run.twin else [])]
    done = subprocess.run(
        command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    if done.returncode:
        raise RunFailed(f"{run.folder.name} exited with {done.returncode}\n{done.stderr.rstrip()}")


def read(run: Run) -> Report:
    report: Report = stepwatch.load(run.folder).report().to_dict()
    if report["status"] != "complete":
        raise RunFailed(f"{run.folder.name} has status {report['status']}")
    if report["ranks"] != run.case.ranks:
        raise RunFailed(f"{run.folder.name} recorded {report['ranks']} of {run.case.ranks} ranks")
    if not report["loop_s"]:
        raise RunFailed(f"{run.folder.name} recorded no training loop")
    return report


def score(plans: dict[Case, list[Run]], rescore: bool) -> int:
    results = []
    for case, runs in plans.items():
        try:
            if not rescore:
                for run in runs:
                    execute(run)
            result = Result(
                case, [read(r) for r in runs if not r.twin], [read(r) for r in runs if r.twin]
            )
        except RunFailed as error:
            print(f"FAIL  {case.name:34}  {error}", flush=True)
            continue
        results.append(result)
        print(describe(result), flush=True)

    print()
    figures = summarise(results)
    for figure in figures:
        mark = {True: "ok", False: "MISS", None: ""}[figure.met]
        print(f"{mark:4}  {figure.text}")
    if failed := len(plans) - len(results):
        print(f"FAIL  {failed} of {len(plans)} cases did not run, and are not in these figures")
    return 1 if failed or any(figure.met is False for figure in figures) else 0


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="cases to run (default: all)")
    parser.add_argument(
        "--quick",
        action="store_true",
        help="one run each of the quick cases, or of those named; no twins, and no savings judged",
    )
    parser.add_argument(
        "--repeats", type=positive, metavar="N", help="runs of each fault and twin (default: 3)"
    )
    parser.add_argument(
        "--healthy-repeats",
        type=positive,
        metavar="N",
        help="runs of each healthy script (default: 5)",
    )
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the run folders here")
    parser.add_argument(
        "--rescore",
        action="store_true",
        help="analyse the folders in --keep again, running nothing (default: all repeats kept)",
    )
    return parser


def repeats_for(case: Case, root: Path, args: argparse.Namespace) -> int:
    asked: int | None = args.repeats if case.fault else args.healthy_repeats
    if asked:
        return asked
    if args.quick:
        return 1
    if args.rescore:
        # At least one, so that a case that was never run is reported as missing.
        return max(1, kept_repeats(case, root))
    return 3 if case.fault else 5


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    if args.rescore and args.keep is None:
        parser.error("--rescore needs --keep DIR")
    known = {case.name: case for case in CASES}
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"no case named {', '.join(unknown)}; choose from {', '.join(known)}")
    cases = [known[name] for name in args.names] or [c for c in CASES if c.quick or not args.quick]

    with tempfile.TemporaryDirectory(prefix="stepwatch-diagnosis-") as scratch:
        root = args.keep or Path(scratch)
        plans = {c: plan(c, root, repeats_for(c, root, args), twins=not args.quick) for c in cases}
        for run in (run for runs in plans.values() for run in runs):
            if args.rescore and not run.folder.is_dir():
                parser.error(f"{run.folder} is missing: select the cases as when they were run")
            if not args.rescore and run.folder.exists():
                parser.error(f"{run.folder} exists: pass --rescore, or keep runs in another folder")
        return score(plans, args.rescore)


if __name__ == "__main__":
    sys.exit(main())
