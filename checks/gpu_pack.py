"""Packs run folders as fixtures: still readable, and without this machine's paths and name."""

import contextlib
import json
import os
import re
import shutil
import site
import socket
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import msgspec

import stepwatch
from stepwatch.store import frames

# A shorter name, such as "gpu", may be an ordinary word, so it is replaced only where it is alone.
SHORTEST_DISTINCT_HOST = 6


class Scrubber:
    def __init__(self, runs: Path, checkout: Path) -> None:
        places: list[tuple[str | Path, str]] = [
            (tempfile.gettempdir(), "/tmp"),
            (os.path.expanduser("~"), "/home/user"),
            (Path.cwd(), "/job"),
            (site.getuserbase(), "/user-base"),
            (sys.base_prefix, "/python"),
            (sys.prefix, "/venv"),
            (checkout, "/checkout"),
            (runs, "/runs"),
        ]
        self.host = socket.gethostname()
        self.names = {
            form: new for old, new in places for form in (str(old), os.path.realpath(old))
        }
        self.names.pop("/", None)
        if len(self.host) >= SHORTEST_DISTINCT_HOST:
            self.names[self.host] = "host"
        longest_first = map(re.escape, sorted(self.names, key=len, reverse=True))
        self.pattern = re.compile(rf"(?<![\w.])(?:{'|'.join(longest_first)})(?![\w-])")

    def text(self, text: str) -> str:
        if text == self.host:
            return "host"
        text = self.pattern.sub(lambda match: self.names[match[0]], text)
        return re.sub(r"(?<=/)(torchinductor_|pytest-of-)[^/\s]+", r"\1user", text)

    def value(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.value(each) for each in value]
        if isinstance(value, dict):
            return {self.value(key): self.value(each) for key, each in value.items()}
        return self.text(value) if isinstance(value, str) else value

    def rank_file(self, content: bytes) -> bytes:
        """Each frame has a length and a checksum, so its record is decoded and written anew."""
        parts = [content[: len(frames.FILE_HEADER)]]
        # A killed process may leave half a frame, which readers drop too.
        with contextlib.suppress(frames.TornFrameError):
            for record in frames.decode(memoryview(content)[len(frames.FILE_HEADER) :]):
                plain = self.value(msgspec.msgpack.decode(msgspec.msgpack.encode(record)))
                parts.append(frames.encode(msgspec.convert(plain, type(record))))
        return b"".join(parts)

    def copy_run(self, source: Path, target: Path) -> None:
        """The page and the windows' summaries are left out: they can be made again."""
        for path in source.rglob("*"):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".frames":
                copy.write_bytes(self.rank_file(path.read_bytes()))
            elif path.suffix == ".json":
                # One that was cut short can't be read by anyone.
                with contextlib.suppress(ValueError):
                    content = json.loads(path.read_bytes(), strict=False)
                    copy.write_text(json.dumps(self.value(content)))
            elif path.suffix == ".intervals":
                shutil.copyfile(path, copy)


def _figures(folder: Path) -> object:
    try:
        report = stepwatch.load(folder).report().to_dict()
    except ValueError:
        return None
    return [report[key] for key in ("loop_s", "steps", "phases", "device")]


def pack(runs: Path, results: str, archive: Path, checkout: Path) -> list[str]:
    """Returns the names of any runs whose figures the packing changed."""
    scrubber, folders = Scrubber(runs, checkout), sorted(runs.iterdir())
    with tempfile.TemporaryDirectory() as scratch:
        packed = Path(scratch)
        (packed / "results.txt").write_text(scrubber.text(results))
        for folder in folders:
            scrubber.copy_run(folder, packed / folder.name)
        with tarfile.open(archive, "w:gz", compresslevel=6) as tar:
            tar.add(packed, "runs", filter=_without_owner)
        return [each.name for each in folders if _figures(each) != _figures(packed / each.name)]


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member
