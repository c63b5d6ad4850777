"""Feeds damaged runs and traces to everything that reads them, under caps on memory and time.

Each must give a report or a ValueError that names a cause. A run's frames get new checksums, since
damage that those catch would reach nothing. A case is made from its number alone.
"""

import argparse
import collections
import functools
import gzip
import json
import random
import re
import resource
import shutil
import signal
import struct
import sys
import tempfile
import time
import traceback
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from stepwatch.analysis.compare import sides
from stepwatch.analysis.compare.changes import compare
from stepwatch.analysis.trace.totals import total_of
from stepwatch.analysis.views.run import views_of
from stepwatch.analysis.views.selection import Selection
from stepwatch.loading.live import LiveReader
from stepwatch.loading.run_export import RunExport
from stepwatch.loading.runs import open_run
from stepwatch.loading.sources import find_sources
from stepwatch.loading.trace_export import TraceExport
from stepwatch.loading.traces import report_with_view
from stepwatch.render.exports.chrome import chrome_trace
from stepwatch.render.exports.csv import as_csv
from stepwatch.render.exports.speedscope import speedscope
from stepwatch.render.json import as_json
from stepwatch.render.page import run_page, trace_page
from stepwatch.render.terminal import comparison, run, traces
from stepwatch.render.terminal.layout import page
from stepwatch.render.terminal.top import top_lines
from stepwatch.store.frames import FILE_HEADER
from stepwatch.system.errors import InputError

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from trace_builder import ALL_REDUCE, FETCH, small_gpu_trace

STORED = Path(__file__).parents[1] / "tests" / "stored"
MAX_CASE_S, MAX_MEMORY_BYTES = 20, 2 << 30

_FRAME = struct.Struct("<IIB")
_NUMBERS = (0, 1, -1, 2, 255, 2**31, -(2**31), 2**53, 2**62, 2**63 - 1, -(2**63), 2**64 - 1)
_FLOATS = (0.0, -1.0, 1e-320, 1e30, 1e308, float("inf"), float("nan"))
_OTHERS = (None, True, "", "\0\x1b</x>", "a" * 3000, [], {}, [[]])
_PIECES = (b'"', b"{", b"}", b"[", b"]", b",", b"\\", b"9" * 25, b"-", b"e308", b"\xff", b"NaN")


def _changed(value: Any, draw: random.Random) -> Any:
    """At one place, mostly deep inside."""
    if isinstance(value, list | dict) and value and draw.random() < 0.93:
        key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy = value.copy()
        copy[key] = _changed(value[key], draw)
        if draw.random() < 0.08:
            del copy[key]
        return copy
    if isinstance(value, bytes) and value:
        at = draw.randrange(len(value)) // 4 * 4
        packed = (struct.pack("<f", draw.choice((0, -1, 1e38, *_FLOATS[-2:]))), draw.randbytes(4))
        return value[:at] + draw.choice((*packed, b"\xff" * 4, b"\0" * 8, b"")) + value[at + 4 :]
    if isinstance(value, int | float) and draw.random() < 0.9:
        nearby = [value + draw.choice((-1, 1)), value // 2] if 0 <= value < 2**62 else []
        return draw.choice([*nearby, *(_NUMBERS if isinstance(value, int) else _FLOATS)])
    return draw.choice(_OTHERS)


def _shuffled(items: list[Any], draw: random.Random) -> None:
    at, to = (draw.randrange(len(items)) for _ in range(2))
    items.insert(to, items[at])
    if draw.random() < 0.7:
        del items[draw.choice((to, at + (to <= at)))]


def _damaged_bytes(content: bytes, draw: random.Random) -> bytes:
    at = draw.randrange(len(content) + 1)
    new = draw.choice((*_PIECES, draw.randbytes(2), content[draw.randrange(at + 1) :][:200]))
    return content[:at] + new + content[at + draw.choice((0, 1, 9, 300, len(content))) :]


def _frames(content: bytes) -> Iterator[tuple[int, Any]]:
    at = len(FILE_HEADER)
    while at < len(content):
        length, _, kind = _FRAME.unpack_from(content, at)
        at += _FRAME.size + length
        yield kind, msgspec.msgpack.decode(content[at - length : at])


def _damaged_frames(content: bytes, draw: random.Random) -> bytes:
    frames = list(_frames(content))
    for _ in range(draw.randint(1, 3)):
        kind = draw.choice([kind for kind, _ in frames])  # and so the rare ones too
        kind = draw.choice([kind, draw.choice(sorted({kind for kind, _ in frames}))])
        at = draw.choice([at for at, each in enumerate(frames) if each[0] == kind])
        frames[at] = kind, _changed(frames[at][1], draw)
        if draw.random() < 0.3:
            _shuffled(frames, draw)
        if draw.random() < 0.1 and len(frames) > 2:
            del frames[(at := draw.randrange(1, len(frames))) : at + draw.choice((1, 99))]
    encoded = [(kind, msgspec.msgpack.encode(value)) for kind, value in frames]
    framed = (_FRAME.pack(len(x), zlib.crc32(x, kind + 1), kind) + x for kind, x in encoded)
    return FILE_HEADER + b"".join(framed)


def fuzz_run(draw: random.Random, scratch: Path) -> None:
    family = draw.choice(("format-*/stepwatch.json", "emulated-gpu/*/stepwatch.json"))
    whole, folder = draw.choice(sorted(STORED.glob(family))).parent, scratch / "run"
    shutil.copytree(whole, folder)
    files = sorted(folder.glob("*.frames")) * 4 + sorted(folder.glob("*.json"))
    for path in dict.fromkeys(draw.sample(files, 2)):
        content = path.read_bytes()
        if draw.random() < 0.1:
            path.write_bytes(_damaged_bytes(content, draw))
        elif path.suffix == ".json":
            path.write_text(json.dumps(_changed(json.loads(content), draw)))
        else:
            path.write_bytes(_damaged_frames(content, draw))
    report = (opened := open_run([folder])).report()
    as_json(report), run.run_text(report)
    export = RunExport([folder], None, Selection(), Selection())

    def compared() -> None:
        side = sides.of_run(next(iter(opened.stages.values())), report, "run")
        as_json(result := compare(side, side, None)), comparison.as_markdown(result, 5)

    def watched() -> None:
        page(lambda layout: [top_lines(LiveReader([folder], 0.1).look(), layout, 24)])

    def drawn() -> None:
        run_page(report, views_of(opened.run, opened.stages, report))

    draw.choice([drawn, compared, watched, *_exports(export, "python")])()


@functools.cache
def _traces() -> list[dict[str, Any]]:
    built = small_gpu_trace()
    built.annotation(FETCH, 1001, 1004)
    built.node(1200, 1300, **{"Sequence number": 1})
    built.kernel(1250, 1900, 1990, name=ALL_REDUCE, **{"In msg nelems": 8, "dtype": "Float"})
    built.copy("Memcpy HtoD (Pageable -> Device)", (2100, 2110), 2105, 2109, 64)
    built.add("python_function", "train.py(3): train", 1000, 1999)
    return [built.document(), json.loads(min(STORED.glob("*/windows/*.json")).read_bytes())]


def fuzz_trace(draw: random.Random, scratch: Path) -> None:
    whole = draw.choices(_traces(), (4, 1))[0]
    for name in range(draw.choice((1, 1, 2))):
        document = whole | {"traceEvents": list(whole["traceEvents"])}
        for _ in range(draw.randint(0, 4)):
            _shuffled(document["traceEvents"], draw)
            document["traceEvents"] = _changed(document["traceEvents"], draw) or [{}]
            if not isinstance(document["traceEvents"], list):
                break
        document = _changed(document, draw) if draw.random() < 0.2 else document
        content = json.dumps(document, indent=draw.choice((None, 1))).encode()
        for _ in range(draw.choice((0, 0, 1, 3))):
            content = _damaged_bytes(content, draw)
        if draw.random() < 0.1:
            content = _damaged_bytes(gzip.compress(content, mtime=0), draw)
        (scratch / f"{name}.json").write_bytes(content)
    sources = find_sources([str(scratch)])
    report, view = report_with_view(sources, draw.choice(("name", "shape", "stack", "module")))
    _no_fault_in(" ".join(report.notes))
    as_json(report), traces.trace_text(report, total := total_of(report.traces))
    exports = _exports(TraceExport(sources, Selection(), Selection()), "kernels")
    draw.choice([lambda: trace_page(report, total, view), *exports * 2])()


def _exports(source: RunExport | TraceExport, stacks: str) -> list[Callable[[], object]]:
    def strictly(parts: Iterator[str]) -> None:
        msgspec.json.decode("".join(parts))

    return [
        lambda: strictly(chrome_trace(source.groups())),
        lambda: strictly(speedscope("", source.profiles(stacks))),
        lambda: list(as_csv(source.rows("steps"))),
    ]


def _no_fault_in(text: str) -> None:
    if found := re.search(r"a fault in stepwatch.*", text):
        raise AssertionError(found[0])


def _too_slow(*_: object) -> None:
    raise KeyboardInterrupt("the case took too long")


def failure_of(target: str, case: int) -> str | None:
    """The traceback, if there is one."""
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)  # which numpy would print
        signal.signal(signal.SIGALRM, _too_slow)
        signal.alarm(MAX_CASE_S)
        try:
            try:
                TARGETS[target](random.Random(case), Path(scratch))
            except InputError as error:
                _no_fault_in(str(error))
        except (Exception, KeyboardInterrupt):
            return traceback.format_exc()
        finally:
            signal.alarm(0)
    return None


TARGETS = {"run": fuzz_run, "trace": fuzz_trace}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--cases", type=int, default=10**9)
    parser.add_argument("--seconds", type=float, default=600)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    deadline, places, count = time.monotonic() + options.seconds, collections.Counter[str](), 0
    while count < options.cases and time.monotonic() < deadline:
        if failure := failure_of(options.target, case := options.first + count):
            place = re.findall(r'File "(.*)", line (\d+)', failure)
            own = [f"{file.rpartition('/stepwatch/')[2]}:{x}" for file, x in place if "src" in file]
            places[key := "".join(own[-1:]) or failure[-80:]] += 1
            if places[key] == 1:
                said = failure if options.cases == 1 else failure.splitlines()[-1][:200]
                print(f"case {case}, {key.strip()}: {said}", flush=True)
        count += 1
    print(f"{options.target}: {count:,} cases, {places.total():,} failures")
    return bool(places)


if __name__ == "__main__":
    sys.exit(main())
