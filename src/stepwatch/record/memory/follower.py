"""Stores a process's levels of memory, and searches for the holders once they keep rising."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING

from stepwatch.record import facts
from stepwatch.record.memory.frames import callers
from stepwatch.record.memory.growth import LevelLog, Staircase
from stepwatch.record.memory.host import heap_slack_bytes
from stepwatch.record.native.core import core
from stepwatch.record.own_time import stall
from stepwatch.store.memory_records import MemoryLevel

if TYPE_CHECKING:
    from stepwatch.record.memory.holders import HolderFinder

_SETTLED = 2  # steps, which allocate the gradients and the optimizer's state
_RISES_IN_A_STEP = 5  # more than between steps, since a forward pass rises too
_MOSTLY_SLACK, _MUCH_SLACK_BYTES = 0.6, 150e6  # what malloc keeps is looked into only when large
_BUDGET_NS, _BUDGET_SHARE = 500_000_000, 0.002  # of the time so far, after which none is begun
_LEAST_SEARCHES = 4  # whatever they take on a busy machine, since a holder may need so many
_QUICK_BYTES = 32e6  # of growth between two levels, which a kill may soon follow
_SHORTEST_NS, _LONGEST_NS = 100_000_000, 1_000_000_000  # between readings, of 0.4 ms each
_SHARE_OF_AGE, _SHARE_IF_RISING, _FLAT_BYTES = 1 / 2, 1 / 20, 1e6  # within those bounds


class MemoryFollower:
    """One process's levels and searches."""

    def __init__(
        self,
        write_soon: Callable[[], None],
        may_search: Callable[[], bool],
        *,
        is_worker: bool = False,
    ) -> None:
        self._write_soon, self._may_search, self._is_worker = write_soon, may_search, is_worker
        self._log, self._log_in_steps = LevelLog(), LevelLog()
        self._between = Staircase(), Staircase()  # of the host, and of the device
        self._recent = Staircase(is_recent=True), Staircase(is_recent=True)
        self._within = Staircase(_RISES_IN_A_STEP), Staircase(_RISES_IN_A_STEP)
        self._finder: HolderFinder | None = None
        self._started_ns, self._spent_ns = core.now_ns(), 0
        self._searches = 0
        self._first_slack: int | None = None
        self.latest: MemoryLevel | None = None  # between steps

    def add(self, level: MemoryLevel) -> int:
        """On the thread that trains, between steps. Return the nanoseconds until the next."""
        before, self.latest = self.latest or level, level
        for each in self._log.add(level):
            facts.add(each)
        for stairs in self._within:
            stairs.begin_again()
        if level.step >= _SETTLED:
            if self._first_slack is None:
                self._first_slack = heap_slack_bytes() or 0
            is_due = self._climb(self._between, level) | self._climb(self._recent, level)
            if is_due and not self._is_mallocs_own():
                self.search(level)
        gain = max(level.host_bytes - before.host_bytes, level.device_bytes - before.device_bytes)
        share = _SHARE_IF_RISING if gain > _FLAT_BYTES else _SHARE_OF_AGE
        wait_ns = min(_LONGEST_NS, max(_SHORTEST_NS, (level.time_ns - self._started_ns) * share))
        if gain > _QUICK_BYTES:
            wait_ns = min(wait_ns, (level.time_ns - before.time_ns) * _QUICK_BYTES / gain)
        return round(wait_ns)

    def add_in_step(self, level: MemoryLevel) -> bool:
        """On any thread, while no step ends. Return whether a search is due."""
        for each in self._log_in_steps.add(level):
            facts.add(each)
        return self._climb(self._within, level)

    def _climb(self, staircases: tuple[Staircase, Staircase], level: MemoryLevel) -> bool:
        for stairs, size_bytes in zip(
            staircases, (level.host_bytes, level.device_bytes), strict=True
        ):
            stairs.add(size_bytes)
        allowed_ns = _BUDGET_NS + _BUDGET_SHARE * (level.time_ns - self._started_ns)
        is_allowed = self._spent_ns < allowed_ns or self._searches < _LEAST_SEARCHES
        return is_allowed and any(each.wants_search() for each in staircases)

    def _is_mallocs_own(self) -> bool:
        """Many healthy runs' heaps go on spreading for a while."""
        host, device = self._between
        is_devices = device.wants_search() or self._recent[1].wants_search()
        if is_devices or self._finder or host.grown_bytes >= _MUCH_SLACK_BYTES:
            return False
        slack = (heap_slack_bytes() or 0) - (self._first_slack or 0)
        if is_slack := slack > _MOSTLY_SLACK * host.grown_bytes:
            host.note_search()
            self._recent[0].note_search()
        return is_slack

    def search(self, level: MemoryLevel, last_frames: list[FrameType] | None = None) -> None:
        """From this thread's stack, or from the frames of the error that ends the process."""
        began_ns, staircases = core.now_ns(), (*self._between, *self._recent, *self._within)
        grown_bytes = max(each.since_search_bytes for each in staircases)
        for each in staircases:
            each.note_search()
        if not self._may_search():
            return
        with stall():
            from stepwatch.record.memory import holders  # few runs need it

            self._finder = self._finder or holders.HolderFinder(
                may_search_widely=not self._is_worker
            )
            frames = last_frames or callers(sys._getframe(1))
            found = self._finder.search(frames, level, grown_bytes, is_last=bool(last_frames))
        facts.add(found)
        for each in staircases:
            each.note_search(has_explained=self._finder.has_explained)
        self._searches += 1
        self._spent_ns += core.now_ns() - began_ns
        self._write_soon()
