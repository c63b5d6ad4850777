"""Puts processes and their windows on one clock.

The processes of one host share its monotonic clock. Hosts' wall clocks can't be trusted, so
another host is placed where its steps begin with the first one's.
"""

import numpy as np

from stepwatch.analysis.run.rank_loops import ProcessLoop
from stepwatch.analysis.trace.trace_data import TraceData
from stepwatch.store.reader import StoredProcess
from stepwatch.store.records import Launch, WindowRecord
from stepwatch.traces.columns import Ints

_SLACK_NS = 1_000_000  # by which a window's events may lie outside its edges on a sound clock
_HEADROOM_NS = 600 * 10**9  # for ranks that start sooner, since viewers drop negative times
_SAME_CLOCK_NS = 1e10  # processes whose offsets from the wall clock round to the same share a clock


class Clocks:
    """The shift from each process's clock to the one that an exported timeline uses."""

    def __init__(self, launches: list[Launch]) -> None:
        self._launched_at = min((each.started_at for each in launches), default=None)
        self._origin_at: float | None = None
        self._step_starts: Ints | None = None  # of the first rank, on the common clock
        self._shifts: dict[tuple[str, int], int] = {}
        self._placed: set[str] = set()
        self._late_ns: dict[str, int] = {}

    @property
    def notes(self) -> list[str]:
        return ["Other hosts are placed by their steps, not their clocks."] if self._late_ns else []

    def add(self, processes: list[StoredProcess], loops: list[ProcessLoop]) -> None:
        """Place one rank's processes."""
        if self._origin_at is None:
            first = processes[0].info
            launched_at = self._launched_at or first.started_at
            is_near = 0 <= first.started_at - launched_at < _HEADROOM_NS / 1e9
            headroom_s = _HEADROOM_NS / 1e9 * (first.world_size > 1)
            self._origin_at = launched_at if is_near else first.started_at - headroom_s
        starts = [each.loop.step_start_ns + self.shift_ns(each.process) for each in loops]
        own = np.concatenate([np.zeros(0, np.int64), *starts])
        if self._step_starts is None:
            self._step_starts = own if len(own) else None
            self._placed = {each.process.info.id.host for each in loops}
        elif shared := min(len(own), len(self._step_starts)):
            hosts = {each.process.info.id.host for each in loops} - self._placed
            late_ns = int(np.median(own[:shared] - self._step_starts[:shared]))
            self._late_ns |= dict.fromkeys(hosts, late_ns)
            self._placed |= hosts

    def shift_ns(self, process: StoredProcess) -> int:
        """What to add to a time on the process's own clock."""
        info = process.info
        assert self._origin_at is not None
        by_wall_ns = round((info.started_at - self._origin_at) * 1e9) - info.started_ns
        # A reboot, or a container's own time, gives a host a second monotonic clock.
        key = info.id.host, round(by_wall_ns / _SAME_CLOCK_NS)
        return self._shifts.setdefault(key, by_wall_ns) - self._late_ns.get(info.id.host, 0)

    def window_shift_ns(
        self, process: StoredProcess, record: WindowRecord, trace: TraceData
    ) -> int:
        """What to add to a time in a window's trace.

        Kineto goes by the wall clock, unless that has been set since the process began.
        """
        info, starts = process.info, trace.host.rows.start_ns
        to_own_ns = trace.columns.base_ns - round(info.started_at * 1e9) + info.started_ns
        if record.recorded_ns and len(starts):
            since_ns, until_ns = record.recorded_ns
            first_ns, last_ns = int(starts.min()) + to_own_ns, int(starts.max()) + to_own_ns
            if first_ns < since_ns - _SLACK_NS or last_ns > until_ns + _SLACK_NS:
                to_own_ns = until_ns - int(trace.host.rows.end_ns.max())
        return to_own_ns + self.shift_ns(process)
