"""A simulated asynchronous device on the fake clock, standing in for `torch.cuda`.

It serves what the emulator can't: exact figures, long runs, graph capture, a second device and a
drifting clock. It keeps the true figures, and records each thing that a profiler must never do.
"""

import contextlib
import threading
from collections import Counter
from types import SimpleNamespace

_LAUNCH_MS = 0.01


class SimulatedDevice:
    def __init__(self, clock, monkeypatch, call_cost_ms=0.0):
        self.clock, self.call_cost_ms = clock, call_cost_ms
        self.initialised, self.capturing = True, False
        self.index = self.current = 0
        self.free_at = 0
        self.drift = 0.0  # of its clock
        self.uuid = None
        self.kernels = []  # phase, start, end
        self.calls = Counter()
        self.offences = []
        self.thread = threading.get_ident()
        self._install(monkeypatch)

    def launch(self, phase, ms, kernels=4, gap_ms=0.0):
        """Queue `ms` of work, gaps included."""
        for _ in range(kernels):
            self.clock.tick(_LAUNCH_MS)
            start = max(self.free_at, self.clock.ns) + round(gap_ms * 1e6)
            self.free_at = start + round((ms / kernels - gap_ms) * 1e6)
            self.kernels.append((phase, start, self.free_at))

    def wait(self):
        self.clock.ns = max(self.clock.ns, self.free_at)

    def true_busy_s(self):
        return sum(end - start for _, start, end in self.kernels) / 1e9

    def _use(self, name, allowed_in_capture=False):
        self.calls[name] += 1
        self.clock.tick(self.call_cost_ms)
        for offence, committed in {
            "initialised a device": not self.initialised or self.current != self.index,
            "disturbed a capture": self.capturing and not allowed_in_capture,
            "used another thread": threading.get_ident() != self.thread,
        }.items():
            if committed:
                self.offences.append(f"{name} {offence}")

    def _install(self, monkeypatch):
        device = self

        class Stream:
            def query(self):
                device._use("query")
                return device.free_at <= device.clock.ns

        class Event:
            def __init__(self, *, enable_timing):
                device._use("create")

            def record(self, stream):
                device._use("record")
                self.at = max(device.free_at, device.clock.ns)

            def query(self):
                device._use("query")
                return self.at <= device.clock.ns

            def elapsed_time(self, later):
                device._use("elapsed_time")
                if max(self.at, later.at) > device.clock.ns:
                    raise RuntimeError("both events must be completed")
                return (later.at - self.at) * (1 + device.drift) / 1e6

        def synchronize(index=None):
            device._use("synchronize")
            device.wait()

        def current_device():
            if not device.initialised:
                device.offences.append("current_device initialised a device")
            return device.current

        @contextlib.contextmanager
        def device_index(index):
            before, device.current = device.current, index
            yield
            device.current = before

        def memory_stats(index):
            held = 3 * 10**9 * (index == device.index)
            return {
                "reserved_bytes.all.current": held,
                "allocated_bytes.all.peak": held // 3,
                "num_alloc_retries": 2,
            }

        def is_capturing():
            device._use("is_capturing", allowed_in_capture=True)
            return device.capturing

        module = SimpleNamespace(
            __name__="torch.cuda",
            Event=Event,
            is_initialized=lambda: device.initialised,
            device_count=lambda: 2,
            current_device=current_device,
            device=device_index,
            current_stream=lambda index: Stream(),
            is_current_stream_capturing=is_capturing,
            synchronize=synchronize,
            memory_stats=memory_stats,
            get_device_properties=lambda index: SimpleNamespace(uuid=device.uuid),
        )
        self.module = module
        monkeypatch.setattr("stepwatch.record.accelerator._device_module", lambda: module)
