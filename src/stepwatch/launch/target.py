"""What `stepwatch run` is to run, checked before anything starts."""

import contextlib
import itertools
import os
import re
import shutil
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from stepwatch.system.errors import InputError

_FORMS = "give a script, `-m module` or `-- command`"
_SKIPS_THE_SHIM = re.compile(r"-[bBdiOPqsuvx]*[EIS]")
_MAX_SHEBANG = 256  # bytes, which is all that Linux reads of that line


@dataclass(frozen=True)
class Target:
    """The command to run, its script if it has one, and a label for the run folder's name."""

    command: list[str]
    label: str
    script: str | None = None

    @property
    def is_our_python(self) -> bool:
        """Whether it runs in this Python and environment, and will run our start-up shim."""
        program, *arguments = self.command
        with contextlib.suppress(OSError), open(shutil.which(program) or program, "rb") as file:
            if (line := file.readline(_MAX_SHEBANG)).startswith(b"#!"):
                words = [x for x in os.fsdecode(line[2:]).split() if Path(x).name != "env"]
                program, *arguments = *words, program
        found, own = Path(shutil.which(program) or program), Path(sys.executable)
        ends_options = "-c", "-m", self.script, self.command[0]
        options = itertools.takewhile(lambda x: x not in ends_options, arguments)
        return (
            found.resolve() == own.resolve()
            and found.parent.resolve() == own.parent.resolve()
            and not any(map(_SKIPS_THE_SHIM.match, options))
        )


def find_target(arguments: list[str]) -> Target:
    match arguments:
        case [] | ["--"] | ["-m"]:
            raise InputError(f"nothing to run: {_FORMS}")
        case ["--", program, *rest]:
            return _command(program, rest)
        case ["-m", module, *rest]:
            return _module(module, rest)
        case [joined, *rest] if joined.startswith("-m"):
            return _module(joined[2:], rest)
    return _script(arguments[0], arguments[1:])


def _script(script: str, arguments: list[str]) -> Target:
    if not os.path.exists(script):
        fix = f"To run a command, put `--` first: `stepwatch run -- {script} ...`"
        raise InputError(
            f"there is no script {script}. {fix if shutil.which(script) else 'Check the path'}"
        )
    if not os.access(script, os.R_OK):
        raise InputError(f"can't read {script}: check its permissions")
    if os.path.isdir(script) and not os.path.exists(os.path.join(script, "__main__.py")):
        raise InputError(f"{script} is a folder with no __main__.py: {_FORMS}")
    if script.endswith(".sh") or _is_binary(script):
        shell = "bash " if script.endswith(".sh") else ""
        raise InputError(f"{script} is not a Python script. Use `stepwatch run -- {shell}{script}`")
    return Target([sys.executable, script, *arguments], Path(script).stem, script)


def _is_binary(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"\x7fELF"


def _module(module: str, arguments: list[str]) -> Target:
    if not _module_may_exist(module):
        raise InputError(
            f"there is no module {module} to run. Check the name, and that it is installed"
        )
    return Target([sys.executable, "-m", module, *arguments], module)


def _module_may_exist(module: str) -> bool:
    """Whether `-m` could find it. Nothing is imported, which would run its packages' code here."""
    top, *inner = module.split(".")
    try:
        spec = (PathFinder.find_spec(top, [os.getcwd()]) or find_spec(top)) if top else None
    except (ImportError, ValueError):
        return True
    for name in inner:
        spec = spec and PathFinder.find_spec(name, list(spec.submodule_search_locations or []))
    if spec and spec.submodule_search_locations is not None:
        spec = PathFinder.find_spec("__main__", list(spec.submodule_search_locations))
    return spec is not None


def _command(program: str, arguments: list[str]) -> Target:
    if not shutil.which(program):
        if program.endswith(".py") and os.path.isfile(program):
            return _script(program, arguments)
        cause = "is not executable" if os.path.isfile(program) else "was not found"
        raise InputError(f"the command {program} {cause}. Check its name, and PATH")
    script = next((argument for argument in arguments if argument.endswith(".py")), None)
    options = set(arguments[: arguments.index(script)]) if script else set()
    if script and Path(program).name.startswith("python") and options <= {"-u", "-B", "-O", "-OO"}:
        _script(script, [])
    return Target([program, *arguments], Path(script or program).stem, script)
