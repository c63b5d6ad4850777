"""What NVIDIA's driver says of a GPU: how busy it is, and whether other processes use it."""

import os
import time
from typing import Any

_PROCESSES_INTERVAL_NS = 5_000_000_000  # listing them is slow, and they seldom change
_AT_WORK_PERCENT = 3  # a desktop's compositor stays below this


class NvmlReader:
    """Gives no readings without the driver's library, or where that has none, as under MIG."""

    def __init__(self, uuid: str | None) -> None:
        self.total, self.readings, self.is_shared = 0.0, 0, False
        self._processes_due_ns = 0
        self._handle: Any = None
        if not uuid:
            return
        try:
            import pynvml  # slow to import, and of no use without a GPU

            self._nvml = pynvml
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        except Exception:  # another package of that name may stand in its place
            pass

    def read(self, now_ns: int) -> None:
        if self._handle is None:
            return
        try:
            self.total += self._nvml.nvmlDeviceGetUtilizationRates(self._handle).gpu / 100
        except self._nvml.NVMLError_NotSupported:
            self._handle = None
            return
        except self._nvml.NVMLError:
            return
        self.readings += 1
        if now_ns >= self._processes_due_ns:
            self._processes_due_ns = now_ns + _PROCESSES_INTERVAL_NS
            self.is_shared = self._others_are_at_work()

    def _others_are_at_work(self) -> bool:
        """Other ranks often hold a context on the first GPU, and never use it."""
        pids: set[int] = set()
        try:
            pids = {x.pid for x in self._nvml.nvmlDeviceGetComputeRunningProcesses(self._handle)}
            if len(pids) < 2:
                return False
            since_us = time.time_ns() // 1000 - _PROCESSES_INTERVAL_NS // 1000
            samples = self._nvml.nvmlDeviceGetProcessUtilization(self._handle, since_us)
        except self._nvml.NVMLError_NotFound:  # none has worked lately
            return False
        except self._nvml.NVMLError:
            return len(pids) > 1
        at_work = {each.pid for each in samples if each.smUtil >= _AT_WORK_PERCENT}
        # In a container our pid is not the driver's, and we must be taken for one of them.
        return bool(at_work - {os.getpid()}) if os.getpid() in pids else len(at_work) > 1
