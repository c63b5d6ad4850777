"""A loop without the steps that windows slowed down."""

from dataclasses import replace

import numpy as np

from stepwatch.analysis.loop import CLOCK_SLACK_NS, Loop, has
from stepwatch.store.records import Window
from stepwatch.store.rows import Flag

_STILL_OPEN = 2**62


def without_windows(loop: Loop, windows: list[Window]) -> Loop:
    spans: dict[int, int] = {}
    for each in windows:
        if each.since_ns is not None:
            spans[each.since_ns] = each.until_ns or _STILL_OPEN
    if not spans or not len(loop.step_s):
        return loop
    since, until = np.array(sorted(spans.items()), np.int64).T
    start = loop.step_start_ns
    end = start + loop.step_phase_ns.sum(axis=1, dtype=np.float64).astype(np.int64)
    kept = np.searchsorted(since, end - CLOCK_SLACK_NS) <= np.searchsorted(
        np.maximum.accumulate(until), start + CLOCK_SLACK_NS
    )
    dropped_s = loop.step_phase_ns[~kept].sum(axis=0, dtype=np.float64) / 1e9
    return replace(
        loop,
        phase_s=np.maximum(0, loop.phase_s - dropped_s),
        step_s=loop.step_s[kept],
        step_start_ns=start[kept],
        step_phase_ns=loop.step_phase_ns[kept],
        step_flags=loop.step_flags[kept],
        step_samples=loop.step_samples[kept],
        step_compiled=loop.step_compiled[kept],
        updates=int(has(loop.step_flags[kept], Flag.UPDATED).sum()),
        left_out_ns=(start[~kept], end[~kept]),
    )
