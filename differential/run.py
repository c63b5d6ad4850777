"""Runs each script alone and under stepwatch, and fails if the two end differently.

It compares stdout, stderr, the exit status and the processes that are left. Scripts print their
weights' hash and the signals that they got, so those are compared too. It needs Linux.

A script declares the rest in comments between its docstring and its first import:

  # group: signals          what --group selects it by
  # exit: -15               its exit status alone, if that is not 0
  # warnings: 1             how many "stepwatch:" lines it expects, if any
  # report: complete        the status that `stepwatch report` must give afterwards
  # stdin: one\\ntwo         what it reads from a pipe
  # signal: SIGTERM tree    sent to its pid, group or tree once it has printed "ready"
  # keys: yes\\n             typed on a terminal under an interactive shell, after "ready";
                            each further line is typed at the next "ready" or prompt
  # trap: USR1              its parent is a shell that traps this signal
  # display: virtual        it has an X display
  # mount: read-only        its folder is a tmpfs in a mount namespace, and turns read-only or
                            full once it has printed "ready"
  # limit: why              it is known to differ, and docs/limits.md says so
  # needs: git              programs; the modules that it imports need no declaration

A script is skipped where something that it needs is absent.
"""

import argparse
import ast
import codecs
import contextlib
import difflib
import importlib.util
import io
import json
import os
import re
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import pexpect
import psutil

_SCRIPTS = Path(__file__).resolve().parent / "scripts"
_STEPWATCH = [sys.executable, "-m", "stepwatch"]
_DECLARATIONS = {
    "group": r"\w+",
    "exit": r"-?\d+",
    "warnings": r"\d+",
    "report": r"\w+",
    "stdin": r".+",
    "signal": r"SIG\w+ (pid|group|tree)",
    "keys": r".+",
    "trap": r"\w+",
    "display": r"virtual",
    "mount": r"read-only|full",
    "limit": r".+",
    "needs": r".+",
}
_PROGRAMS = {
    "keys": ["bash"],
    "trap": ["bash"],
    "display": ["xvfb-run", "xauth"],
    "mount": ["unshare", "nsenter", "mount"],
}
_UNSHARE = ["unshare", "--map-root-user", "--mount"]
_MOUNT_FAULTS = {
    # A remount is refused while a file is open for writing.
    "read-only": 'until mount -o remount,ro "$PWD"; do sleep 0.01; done',
    "full": "! cat /dev/zero >filler",
}
_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
}
_MARK = "DIFFERENTIAL_FOLDER"
_PROMPT = "prompt> "
_TORCH_LOG_STAMP = re.compile(r"(?<=^[IWE])\d{4} [\d:.]+ \d+", re.MULTILINE)  # time and pid
# From Python 3.12. It names a pid, and docs/limits.md says that our threads can cause it.
_FORK_WARNING = re.compile(r"^.*This process \(pid=\d+\) is multi-threaded.*\n.*\n", re.MULTILINE)
_GRACE_S = 3
_DIFF_LINES = 14

_stopping = threading.Event()


@dataclass(frozen=True)
class Script:
    path: Path
    declared: dict[str, list[str]]
    modules: frozenset[str]

    @property
    def name(self) -> str:
        return self.path.stem

    def get(self, key: str, default: str = "") -> str:
        return self.declared.get(key, [default])[0]


@dataclass
class Ending:
    stdout: str = ""
    stderr: str = ""
    status: str = "timed out"
    left_behind: int = 0
    warnings: list[str] = field(default_factory=list)
    report: str = ""


@dataclass
class Place:
    """Where one run happens. All its processes inherit a mark, by which strays are found."""

    root: Path
    timeout_s: float
    variables: dict[str, str]
    enter: list[str] = field(default_factory=list)
    session: int | None = None

    @property
    def folder(self) -> Path:
        return self.root / "work"

    def environment(self) -> dict[str, str]:
        return self.variables | {_MARK: str(self.root)}

    def run(self, *command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*self.enter, *command],
            cwd=self.folder,
            env=self.environment(),
            capture_output=True,
            text=True,
            timeout=self.timeout_s,
        )

    def processes(self) -> list[psutil.Process]:
        found = []
        for process in map(_process, psutil.pids()):
            with contextlib.suppress(psutil.Error, OSError):
                if process is None or process.status() == psutil.STATUS_ZOMBIE:
                    continue
                in_session = os.getsid(process.pid) == self.session
                if in_session or process.environ().get(_MARK) == str(self.root):
                    found.append(process)
        return found

    def kill_all(self) -> None:
        while processes := self.processes():
            _send(signal.SIGKILL, processes)
            time.sleep(0.02)


def _process(pid: int) -> psutil.Process | None:
    try:
        return psutil.Process(pid)
    except psutil.NoSuchProcess:
        return None


def _send(number: int, processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if _stopping.wait(0.02) or time.monotonic() > deadline:
            return False
    return True


def _imports(path: Path) -> set[str]:
    """The top-level modules that a script imports, with those of the helpers beside it."""
    found: set[str] = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            found.add(node.module.partition(".")[0])
    helpers = {name for name in found if path.with_name(f"{name}.py").exists()}
    return (found - helpers).union(*(_imports(path.with_name(f"{name}.py")) for name in helpers))


def load(path: Path) -> Script:
    header = re.split(r"^(?:import|from) ", path.read_text(), maxsplit=1, flags=re.MULTILINE)[0]
    declared: dict[str, list[str]] = {}
    for key, value in re.findall(r"^# ([a-z]+): (.*)$", header, flags=re.MULTILINE):
        if key not in _DECLARATIONS or not re.fullmatch(_DECLARATIONS[key], value):
            raise ValueError(f"{path.name} has a declaration that means nothing: {key}: {value}")
        declared.setdefault(key, []).append(codecs.decode(value, "unicode_escape"))
    return Script(path.resolve(), declared, frozenset(_imports(path)))


def all_scripts() -> list[Script]:
    return [load(path) for path in sorted(_SCRIPTS.glob("[!_]*.py"))]


def missing(script: Script) -> list[str]:
    # tkinter's Python half is there even in a build without Tk.
    modules = sorted("_tkinter" if name == "tkinter" else name for name in script.modules)
    programs = script.get("needs").split()
    programs += [program for key in script.declared for program in _PROGRAMS.get(key, [])]
    absent = [name for name in modules if not importlib.util.find_spec(name)]
    absent += [program for program in programs if not shutil.which(program)]
    if script.get("mount") and not absent:
        probe = [*_UNSHARE, "mount", "-t", "tmpfs", "none", tempfile.gettempdir()]
        if subprocess.run(probe, capture_output=True).returncode:
            absent.append("a mount namespace")
    return absent


@contextlib.contextmanager
def _held(place: Place, wrapper: list[str], setup: str) -> Iterator[list[str]]:
    """Keeps a wrapper's display or namespace open, so that it need not be the script's parent."""
    with subprocess.Popen(
        [*wrapper, "sh", "-c", f"{setup} && exec cat"],
        cwd=place.root,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as holder:
        assert holder.stdout
        if not (words := holder.stdout.readline().split()):
            raise RuntimeError(f"{wrapper[0]} did not start")
        yield words


@contextlib.contextmanager
def _place(script: Script, timeout_s: float) -> Iterator[Place]:
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="differential-")))
        # An inherited STEPWATCH_DISABLE would make every comparison pass.
        inherited = {key: value for key, value in os.environ.items() if key != "STEPWATCH_DISABLE"}
        place = Place(root.resolve(), timeout_s, inherited | _VARIABLES)
        place.folder.mkdir()
        if script.get("display"):
            held = _held(place, ["xvfb-run", "--auto-servernum"], "echo $DISPLAY $XAUTHORITY")
            place.variables["DISPLAY"], place.variables["XAUTHORITY"] = stack.enter_context(held)
        if script.get("mount"):
            held = _held(
                place, _UNSHARE, "mount -t tmpfs -o size=4m none work && cd work && echo $$"
            )
            (pid,) = stack.enter_context(held)
            place.enter = ["nsenter", "-t", pid, "-U", "-m", "-w", "--preserve-credentials"]
        stack.callback(place.kill_all)
        yield place


def _disturb(script: Script, place: Place, pid: int) -> None:
    if fault := script.get("mount"):
        place.run("sh", "-c", _MOUNT_FAULTS[fault]).check_returncode()
    if script.get("signal"):
        name, target = script.get("signal").split()
        if target == "group":
            os.killpg(pid, signal.Signals[name])
        else:
            top = psutil.Process(pid)
            descendants = top.children(recursive=True) if target == "tree" else []
            _send(signal.Signals[name], [*descendants, top])


def _run_detached(script: Script, place: Place, command: list[str]) -> Ending:
    if trapped := script.get("trap"):
        shell = f"trap 'echo the shell got {trapped}' {trapped}; \"$@\"; exit $?"
        command = ["bash", "-c", shell, "bash", *command]
    out, err = place.root / "stdout", place.root / "stderr"
    with out.open("ab") as stdout, err.open("ab") as stderr:
        job = subprocess.Popen(
            [*place.enter, *command],
            cwd=place.folder,
            env=place.environment(),
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    place.session = job.pid
    assert job.stdin
    with contextlib.suppress(BrokenPipeError), job.stdin:
        job.stdin.write(script.get("stdin").encode())

    def ended() -> bool:
        return job.poll() is not None

    def ready() -> bool:
        return b"ready\n" in out.read_bytes()

    ending = Ending()
    if _wait_until(lambda: ended() or ready(), place.timeout_s):
        if not ended():
            _disturb(script, place, job.pid)
        if _wait_until(ended, place.timeout_s):
            ending.status = str(job.returncode)
            if not _wait_until(lambda: not place.processes(), _GRACE_S):
                ending.left_behind = len(place.processes())
    place.kill_all()
    job.wait()
    ending.stdout, ending.stderr = (path.read_text(errors="replace") for path in (out, err))
    return ending


def _run_on_terminal(script: Script, place: Place, command: list[str]) -> Ending:
    shell = pexpect.spawn(
        "bash",
        ["--norc", "--noprofile", "--noediting", "-i"],
        cwd=place.folder,
        env=place.environment() | {"PS1": _PROMPT, "HISTFILE": "", "TERM": "dumb"},
        echo=False,
        encoding="utf-8",
        codec_errors="replace",
    )
    place.session = shell.pid
    shell.logfile_read = screen = io.StringIO()

    def expect(*patterns: str) -> None:
        timed_out = len(patterns)
        if not _wait_until(
            lambda: shell.expect([*patterns, pexpect.TIMEOUT], timeout=0.1) != timed_out,
            place.timeout_s,
        ):
            raise TimeoutError

    ending, line = Ending(), shlex.join(command)
    with contextlib.suppress(TimeoutError, pexpect.EOF):
        expect(_PROMPT)
        shell.sendline(line)
        for keys in script.declared["keys"]:
            expect("ready\r\n", _PROMPT)
            shell.send(keys)
        expect(_PROMPT)
        shell.sendline("echo status $?")
        expect(rf"status (\d+)\r\n{_PROMPT}")
        ending.status = shell.match[1]
        shell.sendline("exec true")
        if not _wait_until(lambda: not place.processes(), _GRACE_S):
            ending.left_behind = len(place.processes())
    place.kill_all()
    shell.close()
    # A terminal has one stream. The shell repeats the command when it stops or resumes a job.
    text = screen.getvalue().replace("\r\n", "\n").replace(line, "COMMAND")
    ending.stdout, ending.warnings = _without_warnings(text.replace(_PROMPT, f"{_PROMPT}\n"))
    return ending


def _without_warnings(text: str) -> tuple[str, list[str]]:
    warning = re.compile(r"^(stepwatch:.*)\n?", re.MULTILINE)
    return warning.sub("", text), warning.findall(text)


def _reported_status(place: Place) -> str:
    report = place.run("sh", "-c", '"$@" report stepwatch-runs/* --json', "sh", *_STEPWATCH)
    return report.stderr.strip() if report.returncode else str(json.loads(report.stdout)["status"])


def run(script: Script, watched: bool, timeout_s: float) -> Ending:
    prefix = [*_STEPWATCH, "run", "--quiet"] if watched else [sys.executable]
    start = _run_on_terminal if script.get("keys") else _run_detached
    with _place(script, timeout_s) as place:
        ending = start(script, place, [*prefix, str(script.path)])
        if watched and script.get("report"):
            ending.report = _reported_status(place)
    ending.stdout = ending.stdout.replace(str(place.folder), "FOLDER")
    stderr = _TORCH_LOG_STAMP.sub("", ending.stderr.replace(str(place.folder), "FOLDER"))
    ending.stderr, warnings = _without_warnings(_FORK_WARNING.sub("", stderr))
    ending.warnings += warnings
    return ending


def _diff(stream: str, alone: str, watched: str) -> list[str]:
    if alone == watched:
        return []
    lines = list(difflib.unified_diff(alone.split("\n"), watched.split("\n"), n=1, lineterm=""))[3:]
    if len(lines) > _DIFF_LINES:
        # A traceback's point is at its end.
        lines[_DIFF_LINES // 2 : -_DIFF_LINES // 2] = ["..."]
    return [f"{stream} (- alone, + under stepwatch):", *(f"  {line[:200]}" for line in lines)]


def differences(script: Script, alone: Ending, watched: Ending) -> list[str]:
    found = []
    for what, before, after in (
        ("exit status", alone.status, watched.status),
        ("processes left behind", alone.left_behind, watched.left_behind),
    ):
        if before != after:
            found.append(f"{what}: {before} alone, {after} under stepwatch")
    found += _diff("stdout", alone.stdout, watched.stdout)
    found += _diff("stderr", alone.stderr, watched.stderr)
    if len(watched.warnings) != (expected := int(script.get("warnings", "0"))):
        found.append(f"warnings: {len(watched.warnings)}, where {expected} were expected")
    if watched.report != script.get("report"):
        found.append(f"stepwatch report says {watched.report}, not {script.get('report')}")
    return found


def check(script: Script, options: argparse.Namespace) -> tuple[str, list[str]]:
    """Gives the verdict, and the lines to print."""
    if _stopping.is_set():
        return "skipped", []
    if absent := missing(script):
        return "skipped", [f"skipped  {script.name}: needs {', '.join(absent)}"]
    alone = run(script, False, options.timeout)
    output = (alone.stdout + alone.stderr).splitlines()
    # A script that fails alone would fail in the same way under stepwatch, and so pass.
    if alone.status != script.get("exit", "0"):
        reason = f"exit status alone: {alone.status}, not {script.get('exit', '0')}"
        return "broken", [f"BROKEN   {script.name}: {reason}", *output[-_DIFF_LINES:]]
    endings = [
        run(script, not options.control, options.timeout)
        for _ in range(options.repeat)
        if not _stopping.is_set()
    ]
    judged = Script(script.path, {}, script.modules) if options.control else script
    differing = [(found, each) for each in endings if (found := differences(judged, alone, each))]
    verdict = "same" if not differing else "limit" if judged.get("limit") else "differs"
    title = f"{verdict.upper() if verdict == 'differs' else verdict:8} {script.name}"
    lines = [f"{title}: {len(differing)} of {len(endings)} differ", *output * options.show]
    if endings:
        found, shown = differing[0] if differing else ([], endings[0])
        lines += found + shown.warnings
    return verdict, lines


def _arguments() -> tuple[argparse.Namespace, list[Script]]:
    known = {script.name: script for script in all_scripts()}
    groups = sorted({script.get("group") for script in known.values()})
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="scripts' names or paths; default: all")
    parser.add_argument("--group", action="append", choices=groups, help="only these groups")
    parser.add_argument("--repeat", type=int, default=1, metavar="N", help="runs under stepwatch")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="scripts at a time")
    parser.add_argument("--timeout", type=float, default=90, metavar="S", help="for each wait")
    parser.add_argument("--show", action="store_true", help="print each script's output alone")
    parser.add_argument(
        "--control", action="store_true", help="repeat without stepwatch, to test the scripts"
    )
    options = parser.parse_args()
    if min(options.repeat, options.jobs) < 1:
        parser.error("--repeat and --jobs must be at least 1")
    if unknown := [name for name in options.names if not (name in known or os.path.isfile(name))]:
        parser.error(f"no such script: {', '.join(unknown)}")
    scripts = [known.get(name) or load(Path(name)) for name in options.names or known]
    scripts = [each for each in scripts if not options.group or each.get("group") in options.group]
    if not scripts:
        parser.error("none of these scripts is in that group")
    return options, scripts


def main() -> int:
    options, scripts = _arguments()
    # Handlers also keep scripts from inheriting the ignored signals of a background job.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda *_: _stopping.set())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    counts = dict.fromkeys(("same", "limit", "differs", "broken", "skipped"), 0)
    with ThreadPoolExecutor(options.jobs) as pool:
        for verdict, lines in pool.map(lambda script: check(script, options), scripts):
            if _stopping.is_set():
                return 130
            counts[verdict] += 1
            print("\n    ".join(lines), flush=True)
    print(", ".join(f"{verdict}: {count}" for verdict, count in counts.items()))
    return 1 if counts["differs"] or counts["broken"] else 0


if __name__ == "__main__":
    sys.exit(main())
