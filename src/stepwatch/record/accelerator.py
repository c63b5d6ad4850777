"""The script's GPU or other accelerator. Nothing here initialises one.

It goes through `torch.cuda` and its like. `torch.accelerator` is absent before torch 2.6, and there
starts the driver when asked for the device. `torch.Event.record` keeps the GIL while the queue is
full, which `torch.cuda.Event.record` does only in older versions.
"""

import contextlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal


def _device_module() -> Any:
    """`torch.cuda` or its like, for the accelerator that torch was built for, present or not."""
    torch = sys.modules.get("torch")
    if not torch:
        return None
    if plugin := vars(torch).get(torch._C._get_privateuse1_backend_name()):
        return plugin
    if torch.backends.cuda.is_built():  # for ROCm too
        return torch.cuda
    return torch.xpu if getattr(torch._C, "_has_xpu", False) else None


def initialised_check() -> Callable[[], bool] | None:
    """The function that says whether the device is in use, or None if none can be timed.

    MPS can't, since its events wait for the device.
    """
    return getattr(_device_module(), "is_initialized", None)


class Accelerator:
    """A device on which the script holds memory, and so already has a context."""

    def __init__(self, index: int) -> None:
        self._module = _device_module()
        self._index = index
        self._is_capturing = getattr(self._module, "is_current_stream_capturing", bool)
        self.uuid: str | None = None

    @classmethod
    def find(cls) -> "Accelerator | None":
        is_initialised = initialised_check()
        if not (is_initialised and is_initialised()):
            return None
        module = _device_module()
        for index in [module.current_device(), *range(module.device_count())]:
            device = cls(index)
            if device.memory_statistics().get("reserved_bytes.all.current"):
                return device
        return None

    def selected(self) -> contextlib.AbstractContextManager[Any]:
        """Make this the current device. Events switch back to that, and would make a context."""
        if self._module.current_device() == self._index:
            return contextlib.nullcontext()
        switch: contextlib.AbstractContextManager[Any] = self._module.device(self._index)
        return switch

    def is_capturing(self) -> bool:
        return bool(self._is_capturing())

    def current_stream(self) -> Any:
        return self._module.current_stream(self._index)

    def new_event(self) -> Any:
        return self._module.Event(enable_timing=True)

    def synchronize(self) -> None:
        with self.selected():
            if not self.is_capturing():
                self._module.synchronize(self._index)

    def memory_statistics(self) -> Mapping[str, int]:
        """The figures of torch's allocator. This calls no driver, so any thread may ask."""
        statistics: Mapping[str, int] = self._module.memory_stats(self._index)
        return statistics

    def allocated(self) -> dict[str, int]:
        """The "current" and "peak" bytes in tensors, without flattening all the other figures."""
        if nested := getattr(self._module, "memory_stats_as_nested_dict", None):
            return dict(nested(self._index).get("allocated_bytes", {}).get("all", {}))
        statistics = self.memory_statistics()
        return {x: statistics.get(f"allocated_bytes.all.{x}", 0) for x in ("current", "peak")}

    def room(self) -> tuple[Literal["device", "device fraction"], int, int] | None:
        """Its limit's kind and size, and all that tensors may take. For the training thread."""
        if not hasattr(self._module, "mem_get_info"):
            return None
        with self.selected():
            if self.is_capturing():
                return None
            free, total = self._module.mem_get_info(self._index)
        free += self.memory_statistics().get("reserved_bytes.all.current", 0)
        fraction_of = getattr(self._module, "get_per_process_memory_fraction", None)
        allowed = round(total * fraction_of(self._index)) if fraction_of else total
        if allowed < free:
            return "device fraction", allowed, allowed
        return "device", total, free

    def describe(self) -> tuple[str, int]:
        """Its name, and the bytes of its memory. Call this on the training thread."""
        properties = self._module.get_device_properties(self._index)
        return str(getattr(properties, "name", "")), int(getattr(properties, "total_memory", 0))

    def identify(self) -> None:
        """Read the UUID, by which NVML knows the device. Call this on the training thread."""
        if self._module.__name__ == "torch.cuda":
            uuid = getattr(self._module.get_device_properties(self._index), "uuid", None)
            self.uuid = f"GPU-{uuid}" if uuid else None


def synchronize() -> None:
    """Wait for the script's device, if it has one."""
    if device := Accelerator.find():
        device.synchronize()
    elif (torch := sys.modules.get("torch")) and torch.backends.mps.is_available():
        torch.mps.synchronize()
