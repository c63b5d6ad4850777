"""Measures where a training step's memory goes, and in which phase it peaks.

The peak is the allocator's own counter, or the kernel's. Resetting it would change what the script
reads, so its phase is the one in which it last rose.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from msgspec.structs import replace

from stepwatch.instrument.patches import AnyFunction, Patches
from stepwatch.instrument.torch.memory.weights import read_weights, saved_bytes
from stepwatch.record import facts, faults
from stepwatch.record.accelerator import Accelerator
from stepwatch.record.memory.frames import callers
from stepwatch.record.memory.host import HostMemory, heap_slack_bytes
from stepwatch.record.native.core import core
from stepwatch.record.native.uncompiled import uncompiled_wrapper
from stepwatch.record.own_time import no_collection
from stepwatch.record.steps.counting import counts
from stepwatch.store.memory_records import MemoryLimit, MemoryUse
from stepwatch.system.attributes import stored

ReadDevice = Callable[[], tuple[Accelerator | None, dict[str, int]]]

_PART = "measuring a step's memory"
_MEASURED_STEPS, _MOST_PASSES = 2, 8  # the second step is the first with the optimizer's state
_MOST_SWITCHES = 16  # between eval() and train(), since some loops switch in every step
_RISE = 1.02  # times the peak so far, from which a new one is put down to another phase
_LARGER = 1.25  # times the weights, from which a sweep's next model is measured anew
_WORTH_WRITING_BYTES = 100e6  # of weights and their state, which a first step may be killed for
_MOST_WRITES = 64  # so that a peak that creeps up leaves a small file


class UseMeter:
    """It wraps the backward pass for a model's first steps only."""

    def __init__(
        self,
        optimizers: Callable[[], list[Any]],
        read_device: ReadDevice,
        write_soon: Callable[[], None],
    ) -> None:
        self._optimizers, self._read_device, self._write_soon = optimizers, read_device, write_soon
        self._patches = Patches()
        self._use: MemoryUse | None = None
        self._peaks, self._phases = [0, 0], ["", ""]  # of the host, and of the device
        self._passes_bytes = self._first_other_bytes = self._largest_bytes = 0
        self._activations: int | None = None
        self._slack_bytes: int | None = None
        self._measured_ns = 0
        self._first_step: int | None = None
        self._first_updates = counts().updates
        self._passes = self._switches = self._writes = 0
        self._counts, self._has_switched = counts(), False
        self.is_measuring, self._has_a_steady_step = True, False

    @property
    def wants_modes(self) -> bool:
        return bool(self._use) and not self.is_measuring and self._switches < _MOST_SWITCHES

    def switch_off(self) -> None:
        self._writes = _MOST_WRITES
        self._end_measuring()

    def _end_measuring(self) -> None:
        self.is_measuring = False
        self._patches.undo()

    def on_new_model(self) -> bool:
        """Return whether it is to be measured."""
        if self._writes >= _MOST_WRITES:
            return False
        weights = read_weights(self._optimizers()[-1:], [])
        if weights.parameter_bytes <= _LARGER * self._largest_bytes:
            return False
        self._largest_bytes, self._first_updates = weights.parameter_bytes, counts().updates
        if weights.parameter_bytes + weights.expected_optimizer_bytes >= _WORTH_WRITING_BYTES:
            facts.add(weights)
            self._write_soon()
        if not self.is_measuring:
            self.is_measuring, self._first_step, self._passes = True, None, 0
        return True

    def on_edge(self, step: int, host: HostMemory, device: dict[str, int]) -> None:
        now, before = counts(), self._counts
        if not self.is_measuring:
            is_validation = self._has_switched and now.backwards - before.backwards <= 1
            has_risen = self._note("validation" if is_validation else None, host, device)
            is_new_state = self._use and self._use.optimizer_bytes is None
            is_new_state = is_new_state and now.updates > self._first_updates
            if is_new_state or (has_risen and is_validation):
                self.write()
        elif self._first_step is None:
            self._begin(step, host, device)
        else:
            self._note("optimizer" if now.updates > before.updates else "backward", host, device)
            self._has_a_steady_step = step > self._first_step
            if step >= self._first_step + _MEASURED_STEPS:
                self._end_measuring()
                self.write()
        self._counts, self._has_switched = now, False

    def on_mode(self, host: HostMemory, device: dict[str, int]) -> None:
        now = counts()
        is_validation = self._has_switched and now.backwards == self._counts.backwards
        if self._note("validation" if is_validation else None, host, device) and is_validation:
            self.write()
        self._counts, self._has_switched, self._switches = now, True, self._switches + 1

    def write(self, frames: list[FrameType] | None = None) -> None:
        """With the models that these frames name, or else those on this thread's stack."""
        if self._writes >= _MOST_WRITES:
            return
        self._writes += 1
        with no_collection():
            use = read_weights(self._optimizers(), frames or callers(sys._getframe(1)))
        if not use.parameter_bytes:
            return
        device, memory = self._read_device()[0], int(use.is_on_device)
        if counts().updates > self._first_updates and use.optimizer_bytes is None:
            use = replace(use, optimizer_bytes=0)
        self._use = replace(
            use,
            activation_bytes=self._activations,
            slack_bytes=self._slack_bytes,
            measured_ns=self._measured_ns,
            peak_bytes=self._peaks[memory],
            peak_phase=self._phases[memory],
        )
        if device and use.is_on_device:
            weights_bytes = use.parameter_bytes + (use.optimizer_bytes or 0)
            self._use = replace(
                self._use,
                resting_bytes=weights_bytes + max(0, self._first_other_bytes - use.parameter_bytes),
                passes_bytes=self._passes_bytes or None,
                limit=(room := device.room()) and MemoryLimit(*room),
            )
        facts.add(self._use)

    def _begin(self, step: int, host: HostMemory, device: dict[str, int]) -> None:
        self._note("set-up", host, device)
        self._first_step, self._has_a_steady_step = step, False
        self._first_other_bytes, self._passes_bytes = device.get("current", 0), 0
        self._activations = None
        engine = sys.modules["torch"].autograd.Variable._execution_engine
        if "run_backward" in stored(engine):
            self._patches.wrap(engine, "run_backward", self._wrap_backward)

    def _note(self, phase: str | None, host: HostMemory, device: dict[str, int]) -> bool:
        """Return whether a peak has risen. With no phase, a usual step has outgrown the others."""
        has_risen = False
        for memory, peak in enumerate((host.high_water, device.get("peak", 0))):
            if peak > _RISE * self._peaks[memory]:
                is_in_steps = self._phases[memory] not in ("set-up", "validation")
                self._phases[memory] = phase or self._phases[memory] * is_in_steps
                has_risen = True
            if memory and phase in ("forward", "backward"):
                known = peak if peak > self._peaks[memory] else device.get("current", 0)
                self._passes_bytes = max(self._passes_bytes, known)
            self._peaks[memory] = max(peak, self._peaks[memory])
        return has_risen

    @faults.guarded(_PART)
    def _around_backward(self, phase: str, roots: tuple[Any, ...] = ()) -> None:
        with faults.skipped_in_a_shortage():
            self._note(phase, HostMemory.read(), self._read_device()[1])
            if roots and self._has_a_steady_step:
                with no_collection():
                    saved = saved_bytes(roots, self._optimizers())
                self._slack_bytes, self._measured_ns = heap_slack_bytes(), core.now_ns()
                self._activations = saved and max(saved, self._activations or 0)

    def _wrap_backward(self, original: AnyFunction) -> AnyFunction:
        graph_task = sys.modules["torch"]._C._current_graph_task_id

        @uncompiled_wrapper
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            is_measured = self.is_measuring and graph_task() == -1 and self._count_pass()
            try:
                if is_measured:
                    self._around_backward("forward", args[0] if args else ())
                result = original(*args, **kwargs)
            except BaseException as error:
                faults.hide_this_frame(error)
                raise
            if is_measured:
                self._around_backward("backward")
            return result

        return run_backward

    @faults.guarded(_PART)
    def _count_pass(self) -> bool:
        """A loop may have no edges, or very many passes in a step."""
        self._passes += 1
        return self._passes <= _MOST_PASSES
