"""Guards a refactoring: the reports on a corpus of runs and traces must stay what they were.

`save` writes what the installed stepwatch prints for each run and trace under some folders.
`compare` sets two such folders side by side, and exits 1 if anything but a new JSON key differs.
"""

import argparse
import contextlib
import difflib
import io
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stepwatch.cli.main import stepwatch

COMMANDS = {
    "json": ["report", "--json"],
    "txt": ["report"],
    "html": ["report", "--html", "OUT"],
    "folded": ["export", "--format", "folded", "--out", "OUT"],
    "csv": ["export", "--format", "csv", "--out", "OUT"],
}
TRACE_ENDINGS = (".json", ".json.gz")
SHOWN_LINES, SHOWN_WIDTH = 6, 400


def inputs_under(folder: Path) -> Iterator[Path]:
    """Each run folder, and each trace both alone and with those beside it."""
    if any(folder.glob("*.frames")):
        yield folder
        return
    entries = sorted(each for each in folder.iterdir() if not each.is_symlink())
    traces = [each for each in entries if each.name.endswith(TRACE_ENDINGS) and each.is_file()]
    yield from traces
    if len(traces) > 1 and not any(each.is_dir() for each in entries):
        yield folder
    for each in filter(Path.is_dir, entries):
        yield from inputs_under(each)


def save_one(path: Path, command: list[str], target: Path) -> None:
    arguments = [str(target) if each == "OUT" else each for each in command]
    printed = io.TextIOWrapper(io.BytesIO(), "utf-8")
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(io.StringIO()):
        try:
            stepwatch.main([*arguments, str(path)], standalone_mode=False)
        except ValueError as refusal:
            target.write_text(json.dumps({"error": str(refusal)}))
            return
    if "OUT" not in command:
        printed.seek(0)
        target.write_text(printed.read())


def save(out: Path, folders: list[Path], formats: list[str], only: str) -> int:
    out.mkdir(parents=True, exist_ok=True)
    paths = [x for folder in folders for x in inputs_under(folder) if re.search(only, str(x))]
    for path in paths:
        name = "--".join(path.parts[1:])[-200:]
        for ending in formats:
            save_one(path, COMMANDS[ending], out / f"{name}.{ending}")
    print(f"{len(paths)} inputs saved in {out}")
    return 0 if paths else 1


def json_differences(old: Any, new: Any, place: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            yield from json_differences(old[key], new.get(key, "<missing>"), f"{place}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from json_differences(*pair, f"{place}[{index}]")
    elif old != new:
        yield f"- {place}: {old!r}"
        yield f"+ {place}: {new!r}"


def differences(old: Path, new: Path) -> list[str]:
    before, after = old.read_text(), new.read_text()
    if before == after:
        return []
    if old.suffix == ".json":
        return list(json_differences(json.loads(before), json.loads(after)))
    return list(difflib.unified_diff(before.splitlines(), after.splitlines(), n=0))[2:]


def compare(old: Path, new: Path) -> int:
    """Of those in `new`, which may be a part."""
    files, changed = sorted(new.iterdir()), 0
    for each in files:
        if lines := differences(old / each.name, each):
            changed += 1
            print(each.name, *(f"  {x[:SHOWN_WIDTH]}" for x in lines[:SHOWN_LINES]), sep="\n")
    print(f"{changed} of {len(files)} outputs differ; {len(list(old.iterdir()))} were saved before")
    return 1 if changed or not files else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    saving = commands.add_parser("save")
    saving.add_argument("out", type=Path)
    saving.add_argument("folders", type=Path, nargs="+")
    saving.add_argument("--formats", default=",".join(COMMANDS), help="default: %(default)s")
    saving.add_argument("--only", default="", metavar="PATTERN", help="of the inputs' paths")
    comparing = commands.add_parser("compare")
    comparing.add_argument("old", type=Path)
    comparing.add_argument("new", type=Path)
    args = parser.parse_args()
    if args.command == "compare":
        return compare(args.old, args.new)
    folders = [each.absolute() for each in args.folders]
    return save(args.out, folders, args.formats.split(","), args.only)


if __name__ == "__main__":
    sys.exit(main())
