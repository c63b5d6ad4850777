"""Where one rank's memory goes, and about how large a batch would fit."""

import numpy as np

from stepwatch.analysis.run.loop import Loop
from stepwatch.analysis.run.memory.limits import device_limit_of, host_limit_of, use_of
from stepwatch.analysis.schema.parts import MemorySummary
from stepwatch.store.memory_records import MemoryLimit, MemoryUse
from stepwatch.store.reader import StoredProcess

_USABLE = 0.9  # of what is free, since an allocator can't fill it to the last byte
# Times the saved activations that a step takes on the host, with their gradients and malloc's gaps.
HOST_OVERHEAD = 2
_SAME_PEAK, _DRIFT_BYTES = 1.2, 100e6  # times another, and on the host that much more
_MOST_STEPS = 90  # in a hundred
_LEAST_VARIABLE_BYTES = 1e6  # under which it is noise that would be scaled up


def summarise_memory(
    process: StoredProcess, loop: Loop, ranks_on_host: int
) -> MemorySummary | None:
    if not (use := use_of(process)) or not use.peak_bytes:
        return None
    readings = process.resources
    slack_bytes: int | None
    if use.is_on_device:
        peak_bytes = max([use.peak_bytes, *(x.device_memory_bytes or 0 for x in readings)])
        reserved = max((x.device_reserved_bytes or 0 for x in readings), default=0)
        slack_bytes, limit = max(0, reserved - peak_bytes), device_limit_of(process)
    else:
        peak_bytes, limit = max(use.peak_bytes, peak_of(process)), host_limit_of(process)
        slack_bytes = use.slack_bytes
    state_bytes, activations = use.optimizer_bytes or 0, use.activation_bytes
    # Most activations are freed by the time that the gradients are all there.
    in_turn = {"optimizer": use.gradient_bytes, "forward": activations or 0}
    at_peak = in_turn.get(use.peak_phase, max(in_turn.values()))
    held_bytes = use.parameter_bytes + state_bytes + at_peak
    held_bytes += 0 if use.is_on_device else slack_bytes or 0
    batch_size, times = _batch_size(use, loop), None
    # What was measured in one early step says nothing of a run that went on to need more.
    measured = next(
        x for x in process.memory_uses if x.peak_bytes and x.measured_ns == use.measured_ns
    )
    least = _SAME_PEAK * measured.peak_bytes + (0 if use.is_on_device else _DRIFT_BYTES)
    own_peak = (
        peak_bytes if use.is_on_device else max((x.high_water_bytes for x in readings), default=0)
    )
    if batch_size is not None and (own_peak <= least or use.peak_phase == "validation"):
        times = batch_times(measured, limit, ranks_on_host)
    is_as_seen = own_peak <= _SAME_PEAK * use.peak_bytes
    return MemorySummary(
        on="device" if use.is_on_device else "host",
        peak_bytes=peak_bytes,
        peak_phase=use.peak_phase if is_as_seen and use.peak_phase else None,
        parameter_bytes=use.parameter_bytes,
        gradient_bytes=use.gradient_bytes,
        optimizer_bytes=use.optimizer_bytes,
        activation_bytes=activations,
        other_bytes=max(0, peak_bytes - held_bytes),
        slack_bytes=slack_bytes,
        limit=limit.kind if limit else None,
        limit_bytes=(limit.size_bytes or None) if limit else None,
        batch_size=batch_size or None,
        batch_times=times,
        largest_batch=_rounded_down(batch_size * times) if batch_size and times else None,
    )


def _batch_size(use: MemoryUse, loop: Loop) -> int | None:
    """That of the measured step, or 0 if it was not seen. None if that is unlike this loop's."""
    if not (loop.start_ns <= use.measured_ns <= loop.end_ns and len(loop.step_samples)):
        return None
    step = max(0, int(loop.step_at(np.array([use.measured_ns]))[0]))
    measured, usual = int(loop.step_samples[step]), np.percentile(loop.step_samples, _MOST_STEPS)
    return measured if usual <= _SAME_PEAK * measured else None


def peak_of(process: StoredProcess) -> int:
    """On the host, with the workers' own pages and shared memory."""
    peaks = (max(x.total_bytes or x.memory_bytes, x.high_water_bytes) for x in process.resources)
    return max(peaks, default=0)


def batch_times(use: MemoryUse, limit: MemoryLimit | None, ranks_on_host: int) -> float | None:
    """By how much the batch could grow, if all that the two passes add grows with it."""
    if not limit:
        return None
    if use.is_on_device:
        if use.passes_bytes is None or use.resting_bytes is None or not use.limit:
            return None
        # With few activations, it is the gradients that make the passes' peak.
        variable = max(use.passes_bytes - use.resting_bytes - use.gradient_bytes, 0)
        variable = max(variable, use.activation_bytes or 0)
        room = _USABLE * use.limit.free_bytes - use.resting_bytes - use.gradient_bytes
    else:
        variable = HOST_OVERHEAD * (use.activation_bytes or 0)
        room = variable + _USABLE * limit.free_bytes / ranks_on_host
    return max(1.0, room / variable) if variable >= _LEAST_VARIABLE_BYTES else None


def _rounded_down(count: float) -> int:
    """To two digits."""
    unit = 10 ** max(0, len(str(int(count))) - 2)
    return int(count // unit * unit)
