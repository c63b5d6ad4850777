"""The script's device, through `torch.accelerator`. Nothing here initialises one."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from typing import Any


def device_type() -> str | None:
    """The kind of accelerator that the imported torch was built for, present or not."""
    accelerator = getattr(sys.modules.get("torch"), "accelerator", None)
    try:
        device = accelerator.current_accelerator() if accelerator else None
    except RuntimeError:  # how torch 2.6 says that there is none
        return None
    return device.type if device is not None else None


def initialised_check() -> Callable[[], bool] | None:
    """None where torch can't say, as with MPS, whose events also wait for the device."""
    kind = device_type()
    return (
        getattr(getattr(sys.modules["torch"], kind, None), "is_initialized", None) if kind else None
    )


class Accelerator:
    """A device on which the script holds memory, and so already has a context."""

    def __init__(self, index: int) -> None:
        self._torch = sys.modules["torch"]
        self._kind = device_type()
        self._index = index
        self._nvml: tuple[Any, Any] | None = None
        self._uuid: str | None = None

    @classmethod
    def find(cls) -> "Accelerator | None":
        is_initialised = initialised_check()
        if not (is_initialised and is_initialised()):
            return None
        api = sys.modules["torch"].accelerator
        current = api.current_device_index()
        for index in [current, *range(api.device_count())]:
            device = cls(index)
            if device.memory_statistics().get("reserved_bytes.all.current"):
                return device
        return None

    def selected(self) -> contextlib.AbstractContextManager[Any]:
        """Events switch back to the current device, which would create a context on it."""
        api = self._torch.accelerator
        if api.current_device_index() == self._index:
            return contextlib.nullcontext()
        switch: contextlib.AbstractContextManager[Any] = api.device_index(self._index)
        return switch

    def stream_unless_capturing(self) -> Any:
        stream = self._torch.accelerator.current_stream(self._index)
        if hasattr(stream, "is_capturing"):
            return None if stream.is_capturing() else stream
        capturing = self._kind == "cuda" and self._torch.cuda.is_current_stream_capturing()
        return None if capturing else stream

    def new_event(self) -> Any:
        return self._torch.Event(self._kind, enable_timing=True)

    def synchronize(self) -> None:
        with self.selected():
            if self.stream_unless_capturing() is not None:
                self._torch.accelerator.synchronize(self._index)

    def memory_statistics(self) -> Mapping[str, int]:
        """From torch's allocator. This makes no call to the driver, so any thread may ask."""
        api = self._torch.accelerator
        owner = api if hasattr(api, "memory_stats") else getattr(self._torch, str(self._kind))
        statistics: Mapping[str, int] = owner.memory_stats(self._index)
        return statistics

    def identify(self) -> None:
        """NVML numbers devices its own way, so it needs the UUID. Call on the training thread."""
        if self._kind == "cuda":
            uuid = getattr(self._torch.cuda.get_device_properties(self._index), "uuid", None)
            self._uuid = f"GPU-{uuid}" if uuid else None

    def utilization(self) -> float | None:
        """None without the `nvml` extra, and where the driver gives no figure, as under MIG."""
        uuid, self._uuid = self._uuid, None
        try:
            if uuid:
                import pynvml

                pynvml.nvmlInit()
                self._nvml = pynvml, pynvml.nvmlDeviceGetHandleByUUID(uuid)
            if self._nvml:
                library, handle = self._nvml
                return float(library.nvmlDeviceGetUtilizationRates(handle).gpu / 100)
        except Exception:
            self._nvml = None
        return None


def synchronize() -> None:
    """Wait for the script's device, if it has one."""
    if device := Accelerator.find():
        device.synchronize()
    elif device_type() == "mps" and sys.modules["torch"].accelerator.is_available():
        sys.modules["torch"].accelerator.synchronize()
