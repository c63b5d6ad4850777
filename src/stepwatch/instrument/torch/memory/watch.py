"""Reads the level of memory at the edges of some steps, and in a step that goes on for long."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from stepwatch.instrument import versions
from stepwatch.instrument.torch.loader_settings import fork_listeners
from stepwatch.instrument.torch.memory.use import UseMeter
from stepwatch.instrument.torch.training_loop import mode_listeners
from stepwatch.record import facts, faults
from stepwatch.record.accelerator import Accelerator
from stepwatch.record.memory.follower import MemoryFollower
from stepwatch.record.memory.frames import callers
from stepwatch.record.memory.host import HostMemory
from stepwatch.record.native.core import core
from stepwatch.record.own_time import stall
from stepwatch.record.steps.counting import counts
from stepwatch.record.steps.timeline import LoopPosition
from stepwatch.store.memory_records import MemoryLevel
from stepwatch.store.records import ResourceReading
from stepwatch.store.rows import COMPILE
from stepwatch.system.attributes import stored

_PART = "watching memory"
_EACH_STEP_UNTIL = 4  # steps, in which memory changes most
_OVERDUE_NS = 1_500_000_000  # with no reading, since steps have turned slow
_RISE_BYTES = 8e6  # in the collector's readings, which brings the next of ours forward
_COPIED_BYTES = 30e6  # by a worker, which is more than running Python makes it copy
_MOST_DATASETS = 8  # that are looked into


class MemoryWatch:
    """A listener to the edges of steps. The collector gives it its readings too."""

    def __init__(
        self,
        optimizers: Callable[[], list[Any]],
        write_soon: Callable[[], None],
        set_alarm: Callable[[], None],
    ) -> None:
        self._origin, self._set_alarm = counts(), set_alarm
        self._follower = MemoryFollower(write_soon, may_search)
        self.use = UseMeter(optimizers, self._read_device, write_soon)
        if not versions.knows_torch():
            self.use.switch_off()
        self._device: Accelerator | None = None
        self._due: int | None = 0
        self._edges_seen, self._highest_bytes, self._is_busy = -1, 0, False
        self._wants_search = self._wants_datasets = False
        self._iterators: dict[int, weakref.ref[Any]] = {}  # with forks, by their datasets' ids
        self._datasets_seen: set[int] = set()
        fork_listeners.append(self._on_fork)
        mode_listeners.append(self._on_mode)

    @property
    def step(self) -> int:
        return counts().steps_since(self._origin)

    @property
    def has_trained(self) -> bool:
        return counts().backwards > self._origin.backwards

    @property
    def steps_to_alarm(self) -> int | None:
        return None if self._due is None else max(1, self._due - self.step)

    def close(self) -> None:
        self._due = None
        self.use.switch_off()
        fork_listeners[:] = [each for each in fork_listeners if each != self._on_fork]
        mode_listeners[:] = [each for each in mode_listeners if each != self._on_mode]

    def on_edge(self) -> None:
        if self._due is None or self._is_busy or (step := self.step) < self._due:
            return
        self._due = step + 1
        with self._at_work():
            before, (host, device) = self._follower.latest, self._read()
            level = MemoryLevel(core.now_ns(), step, host.held, device.get("current", 0))
            self.use.on_edge(step, host, device)
            wait_ns = self._follower.add(level)
            if before and step >= _EACH_STEP_UNTIL and not self.use.is_measuring:
                passed = step - before.step
                fitting = passed * wait_ns // max(1, level.time_ns - before.time_ns)
                self._due = step + max(1, min(4 * passed, fitting))
            if self._wants_datasets:
                self._look_into_datasets()

    def on_overdue(self) -> None:
        """The core calls this on the main thread, between any two instructions."""
        if self._wants_search and not self._is_busy and self._due is not None:
            self._wants_search = False
            with self._at_work():
                self._follower.search(self.level_now())

    def on_reading(
        self, reading: ResourceReading, held_bytes: int, position: LoopPosition | None
    ) -> None:
        """On the collector's thread."""
        if self._due is None:
            return
        edges, latest = counts().edges, self._follower.latest
        if edges == self._edges_seen and not (position and position.phase == COMPILE):
            device = self._device.allocated() if self._device else {}
            sizes = held_bytes, device.get("current", 0)
            is_evaluating = bool(position and position.is_evaluating)
            level = MemoryLevel(reading.time_ns, self.step, *sizes, True, is_evaluating)
            if self._follower.add_in_step(level):
                self._wants_search = core.call_soon()
        self._edges_seen = edges
        is_copying = reading.worker_copied_bytes > _COPIED_BYTES * reading.workers
        self._wants_datasets = is_copying and bool(self._iterators)
        is_overdue = latest and reading.time_ns - latest.time_ns > _OVERDUE_NS
        has_risen = held_bytes > self._highest_bytes + _RISE_BYTES
        self._highest_bytes = held_bytes if has_risen else self._highest_bytes
        if self._wants_datasets or is_overdue or has_risen:
            self._read_at_next_edge()

    def on_new_model(self) -> None:
        if self._due is not None and not self._is_busy:
            with self._at_work():
                if self.use.on_new_model():
                    self._read_at_next_edge()

    def level_now(self) -> MemoryLevel:
        host, device = self._read()
        return MemoryLevel(core.now_ns(), self.step, host.held, device.get("current", 0), True)

    def on_exhaustion(self, frames: list[FrameType], level: MemoryLevel) -> None:
        """Memory has run out, and the error that has these frames ends the process."""
        if self._due is not None:
            with self._at_work():
                self.use.write(frames)
                self._follower.search(level, frames)
                if self._iterators:
                    self._look_into_datasets()

    @property
    def device(self) -> Accelerator | None:
        self._device = self._device or Accelerator.find()
        return self._device

    def _read_at_next_edge(self) -> None:
        if (due := self._due) is not None:
            self._due = min(due, self.step + 1)
            self._set_alarm()

    def _read(self) -> tuple[HostMemory, dict[str, int]]:
        return HostMemory.read(), self._read_device()[1]

    def _read_device(self) -> tuple[Accelerator | None, dict[str, int]]:
        device = self.device
        return device, device.allocated() if device else {}

    def _on_fork(self, iterator: object) -> None:
        key = id(stored(iterator).get("_dataset"))
        has_room = len(self._datasets_seen | self._iterators.keys() | {key}) <= _MOST_DATASETS
        if has_room and key not in self._datasets_seen:
            self._iterators[key] = weakref.ref(iterator)

    @faults.guarded(_PART)
    def _on_mode(self, model: object) -> None:
        if self._due is not None and not self._is_busy and self.use.wants_modes:
            with self._at_work():
                self.use.on_mode(*self._read())
                self._read_at_next_edge()

    def _look_into_datasets(self) -> None:
        self._wants_datasets = False
        with stall():
            from stepwatch.record.memory.datasets import objects_in  # few runs need it

            iterators, self._iterators = self._iterators, {}
            for key, iterator in iterators.items():
                if (dataset := stored(iterator()).get("_dataset")) is not None and may_search():
                    self._datasets_seen.add(key)
                    if found := objects_in(dataset, callers(sys._getframe(1))):
                        facts.add(found)

    @contextlib.contextmanager
    def _at_work(self) -> Iterator[None]:
        self._is_busy = True
        try:
            with faults.skipped_in_a_shortage():
                yield
        except Exception as error:
            self.close()
            faults.report(_PART, error)
        finally:
            self._is_busy = False


def may_search() -> bool:
    return versions.may_rely_on_torch("What holds memory is not looked for.")
