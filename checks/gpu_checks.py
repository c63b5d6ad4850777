"""The checks of `make gpu`, in order of worth, for as long as the time budget lasts."""

import ast
import contextlib
import importlib.util
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from cases import HERE, Case
from cuda_cases import CUDA_CASES
from gpu_kineto import compare_with_window
from gpu_pack import pack
from reading import Run, RunFailed
from running import EMULATE, OutOfTime, execute, started
from scoring import Figure, Result, describe, summarise
from suites import EMULATED, REAL_GPU

ROOT = HERE.parent
PACKING_S = 15
# No script gets through its imports and its loop in less.
SHORTEST_S = 8
# So that one that is stuck leaves time for the others.
LONGEST_S = 120
# Cases whose steps are alike, with the steps in their windows. Where the host runs ahead, a window
# also sees the kernels of the step before it, so it must be long.
WINDOW_CASES = {"item_each_step": 30, "narrow_blocks": 5, "pageable_table": 30, "python_filter": 30}

PROBE = """
import json, torch
from stepwatch.record.native.core import CORE_NAME
count = torch.cuda.device_count() if torch.cuda.is_available() else 0
name = count and torch.cuda.get_device_name()
print(json.dumps([count, f"{count} x {name}, torch {torch.__version__}, {CORE_NAME} core"]))
"""


class Unusable(Exception):
    """The checks can't start."""


def has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def absent_libraries(script: Path) -> list[str]:
    source, names = script.read_text(), set[str]()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            names.add(node.module)
    packages = {name.partition(".")[0] for name in names}
    packages -= {path.stem for path in script.parents[1].glob("*.py")}
    packages |= {"accelerate"} if "transformers" in packages else set()
    packages |= {"triton"} if "torch.compile(" in source else set()
    return sorted(name for name in packages if not has(name))


def alternating(cases: Sequence[Case]) -> list[Case]:
    """So that the end of the budget leaves out faulty and healthy cases alike."""
    pairs = itertools.zip_longest([x for x in cases if x.fault], [x for x in cases if not x.fault])
    return [case for pair in pairs for case in pair if case]


class Checks:
    def __init__(self, rehearses: bool, deadline: float, runs: Path) -> None:
        self.suite = EMULATED if rehearses else REAL_GPU
        self.deadline, self.runs = deadline, runs
        self.devices = 0
        self.lines: list[str] = []
        self.results: dict[str, Result] = {}
        self.left_out: list[str] = []
        self.has_failed = False

    def say(self, line: str) -> None:
        self.lines.append(line)
        print(line, flush=True)

    def skip(self, name: str, reason: str) -> None:
        self.say(f"skip  {name:34}  {reason}")

    def judge(self, figure: Figure) -> None:
        self.has_failed |= figure.met is False
        self.say(str(figure))

    def limit_s(self) -> float:
        left_s = self.deadline - time.monotonic()
        if left_s < SHORTEST_S:
            raise OutOfTime
        return min(left_s, LONGEST_S)

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        try:
            yield
        except RunFailed as error:
            if isinstance(error, OutOfTime) and self.deadline - time.monotonic() < SHORTEST_S:
                self.left_out.append(name)
            else:
                self.has_failed = True
                self.say(f"FAIL  {name:34}  {error}")

    def python(self, name: str, *arguments: str) -> str:
        command = [*(EMULATE if self.suite.emulated else ()), sys.executable, *arguments]
        with started(name, command, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, self.limit_s()) as job:
            job.has_ended()
            return job.output

    def probe(self) -> None:
        try:
            output = self.python("the test for a GPU", "-W", "ignore", "-c", PROBE)
        except RunFailed as error:
            raise Unusable(str(error) or "the budget is too short for any check") from None
        self.devices, description = json.loads(output.splitlines()[-1])
        if not self.devices:
            raise Unusable(f"torch in {sys.executable} finds no CUDA GPU. See `make gpu-rehearsal`")
        self.say(description)
        if self.suite.emulated:
            self.say("This is a rehearsal. All figures are emulated, and say nothing of a card.")
        if not has("pynvml"):
            self.say("nvidia-ml-py is missing, so all runs are without NVML.")

    def obstacle(self, case: Case) -> str | None:
        if case not in self.suite.cases:
            if self.suite.emulated:
                return "the emulator has no CUDA graphs, Triton or cuDNN"
            return "its fault is a setting of the emulator"
        if case.ranks > self.devices:
            return f"it needs {case.ranks} GPUs"
        absent = absent_libraries(case.script(self.suite.folder))
        return f"it needs {', '.join(absent)}" if absent else None

    def verdict(self, case: Case) -> None:
        if reason := self.obstacle(case):
            self.skip(case.name, reason)
            return
        with self.attempt(case.name):
            seen = execute(Run(self.suite, case, self.runs / case.name), limit_s=self.limit_s())
            self.results[case.name] = Result(self.suite, case, [seen])
            self.say(describe(self.results[case.name]))

    def window(self, result: Result) -> None:
        name = f"{result.case.name}-window"
        if self.suite.emulated:
            self.skip(name, "the emulator has no CUPTI; the busy share is held to its truth")
            return
        with self.attempt(name):
            run = Run(self.suite, result.case, self.runs / name)
            schedule = f"wait=3,warmup=1,active={WINDOW_CASES[result.case.name]},repeat=1"
            windowed = execute(run, ["--schedule", schedule], self.limit_s()).report
            figure = compare_with_window(result.runs[0], windowed, has_nvml=has("pynvml"))
            self.judge(Figure(f"{name:34}  {figure.text}", figure.met))

    def tests(self) -> None:
        name = "tests/test_gpu.py"
        if not has("pytest"):
            self.skip(name, "it needs pytest")
            return
        with self.attempt(name):
            options = ("--noconftest", "-q", "--tb=short", "-p", "no:cacheprovider")
            lines = self.python(name, "-m", "pytest", *options, str(ROOT / name)).splitlines()
            self.say(f"ok    {name:34}  {lines[-1]}")
            for line in (each for each in lines if each.startswith("SKIPPED")):
                self.skip(name, line.partition(": ")[2])

    def overhead(self) -> None:
        if self.suite.emulated:
            self.skip("torch.profiler's cost on a GPU", "with no CUPTI, it records the host only")
        with self.attempt("overhead"):
            options = ["--host-only"] if self.suite.emulated else []
            output = self.python("overhead", str(ROOT / "checks" / "gpu_overhead.py"), *options)
            for line in (each for each in output.splitlines() if each.startswith("overhead")):
                self.judge(Figure(f"emulated: {line}" if self.suite.emulated else line))

    def run(self, cases: Sequence[Case]) -> None:
        first = [x for x in cases if x.real_only or x.quick or x.name in WINDOW_CASES]
        for case in alternating(first):
            self.verdict(case)
        for name in WINDOW_CASES:
            if name in self.results:
                self.window(self.results[name])
        self.tests()
        self.overhead()
        for case in alternating([case for case in cases if case not in first]):
            self.verdict(case)

    def sum_up(self) -> None:
        self.say("")
        for figure in summarise(self.suite, list(self.results.values())):
            self.judge(figure)
        self.say("      No repaired twin was run, so savings are not judged.")
        if self.left_out:
            self.say(f"      Left out for lack of time: {', '.join(self.left_out)}")
        if not self.results:
            self.judge(Figure("no case was run", met=False))


def check_all(names: Sequence[str], rehearses: bool, deadline: float, out: Path) -> int:
    known = {case.name: case for case in CUDA_CASES}
    if unknown := [name for name in names if name not in known]:
        raise Unusable(f"no case named {', '.join(unknown)}; choose from {', '.join(known)}")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Unusable(f"can't write to {out}: {error.strerror}") from None
    with tempfile.TemporaryDirectory(prefix="stepwatch-gpu-") as scratch:
        checks = Checks(rehearses, deadline - PACKING_S, Path(scratch))
        checks.probe()
        # Time on a GPU is scarce, so whatever goes wrong, the runs so far are kept.
        try:
            checks.run([known[name] for name in dict.fromkeys(names)] or CUDA_CASES)
            checks.sum_up()
        finally:
            results = "\n".join(checks.lines) + "\n"
            (out / "results.txt").write_text(results)
            archive = out / ("emulated-runs.tar.gz" if rehearses else "gpu-runs.tar.gz")
            damaged = pack(checks.runs, results, archive, ROOT)
    for name in damaged:
        print(f"FAIL  {name} reads differently once packed")
    print(f"      The runs are in {archive}")
    return 1 if checks.has_failed or damaged else 0
