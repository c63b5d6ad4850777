"""native/columns.h in Python. _core.pyi documents both."""

import heapq
import sys
from operator import sub

from stepwatch.record.native.events import ALL_THREADS, EVENT

_SEARCH_STRIDE = 64  # events


def all_concern(thread: int, events: bytes, /) -> bool:
    return set(memoryview(events).cast("i")[5 :: EVENT.size // 4]) <= {thread, ALL_THREADS}


def find_runs(events: bytes, max_period: int, min_repeats: int, /) -> list[tuple[int, int, int]]:
    count, runs, at = len(events) // EVENT.size, [], 0
    # torch imports numpy, which `repeat_rows` needs. A process without it is not made to.
    if count < min_repeats or "numpy" not in sys.modules:
        return []
    import numpy as np

    shapes = bytearray(events)
    np.frombuffer(shapes, np.int64)[:: EVENT.size // 8] = 0  # each event's time
    while at + min_repeats <= count:
        start, longest = at * EVENT.size, max_period * EVENT.size
        again = shapes.find(
            shapes[start : start + longest], start + EVENT.size, start + 2 * longest
        )
        repeats = 0
        if again > 0 and (again - start) % EVENT.size == 0:
            for stride in (64, 8, 1):
                steps = shapes[start:again] * stride
                while shapes.startswith(steps, start + repeats * (again - start)):
                    repeats += stride
        period = (again - start) // EVENT.size
        if repeats > min_repeats:
            runs.append((at, period, repeats))
        at += max(_SEARCH_STRIDE, repeats * period)
    return runs


def repeat_rows(
    events: bytes, first: int, count: int, phases: bytes, lags: bytes, row: bytes, width: int, /
) -> bytes:
    import numpy as np

    lengths = np.diff(np.frombuffer(events, np.int64)[:: EVENT.size // 8], prepend=0)
    phase_ns, period = np.zeros((count, width), np.int64), len(phases)
    for index, (phase, lag) in enumerate(zip(phases, lags, strict=True)):
        phase_ns[:, phase] += lengths[first + index - lag * period :: period][:count]
    rest = f"V{len(row) - 8 - 4 * width}"
    rows = np.frombuffer(row, [("start", "<i8"), ("ns", "<f4", width), ("", rest)]).repeat(count)
    row_ns = phase_ns.sum(axis=1)
    rows["start"] += row_ns.cumsum() - row_ns
    rows["ns"] = phase_ns
    return rows.tobytes()


def longest_rows(
    rows: bytes, row_size: int, end_ns: int, first: int, skipped: int, count: int, /
) -> list[tuple[int, int]]:
    own = memoryview(rows)[first * row_size :]
    starts = own.cast("q")[:: row_size // 8].tolist()
    flags = own.cast("I")[row_size // 4 - 1 :: row_size // 4]
    lengths = enumerate(zip(map(sub, [*starts[1:], end_ns], starts), flags, strict=True), first)
    fitting = ((at, ns) for at, (ns, each) in lengths if ns > 0 and not each & skipped)
    return heapq.nlargest(count, fitting, key=lambda each: each[1])
