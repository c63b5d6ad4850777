"""What it costs to pass a batch from a DataLoader worker to the training thread."""

from statistics import median

from stepwatch.analysis.run.loop_data import LoopData
from stepwatch.analysis.run.resources import machine_slowness
from stepwatch.analysis.stacks import Stack
from stepwatch.store.rows import DATA
from stepwatch.store.samples import State

# On a machine of the usual speed, as `benchmarks/handover.py` checks. A batch passes through two
# queues; each tensor's file descriptor is sent over a new connection; and its shared memory is
# mapped page by page on both sides.
_BATCH_S, _TENSOR_S, _BYTE_S = 0.6e-3, 0.35e-3, 0.4e-9
_UNSEEN_BATCH_S = 1.3e-3  # where a run does not show its batches: small inputs and their labels
_MIN_SAMPLES = 10  # of receiving, from which their time is good to about a third


def handover_s(data: LoopData) -> float:
    """What one batch costs either side: measured if there are workers, and otherwise estimated.

    What is measured leaves out the pages of shared memory, which a run with workers already has in
    a worker's time for a batch and in the training thread's work.
    """
    sending_s = data.workers.sending_s
    if sending_s is None:
        return _on_the_usual_machine_s(data) * machine_slowness(data.process)
    # Either can be hidden: sending overlaps a busy worker's next batch, and with pin_memory
    # another thread receives.
    receiving_s = _receiving_s(data)
    if receiving_s is None:
        receiving_s = _UNSEEN_BATCH_S * machine_slowness(data.process)
    return max(sending_s, receiving_s)


def _on_the_usual_machine_s(data: LoopData) -> float:
    loader = data.loader
    passes_ns = {each.time_ns for each in data.passes if each.settings == loader}
    costs_s = [
        _BATCH_S + _TENSOR_S * each.tensors + _BYTE_S * each.size_bytes
        for each in data.process.first_batches
        if each.pass_ns in passes_ns
    ]
    return median(costs_s) if costs_s else _UNSEEN_BATCH_S


def _receiving_s(data: LoopData) -> float | None:
    """The training thread's CPU time for it in a step. None if too few samples say."""
    samples = data.samples
    receiving = samples.in_phases(DATA) & samples.where(_is_receiving)
    running = receiving & samples.in_state(State.RUNNING)
    if running.sum() < _MIN_SAMPLES:
        return None
    # A thread that waits for a core is sampled as running too.
    cpu_s, queued_s = data.growth_in_loop("thread_cpu_s"), data.growth_in_loop("thread_queued_s")
    on_a_core = cpu_s / (cpu_s + queued_s) if cpu_s and queued_s else 1.0
    return samples.seconds(running) * on_a_core / len(data.loop.step_s)


def _is_receiving(stack: Stack) -> bool:
    return any(
        frame.function.name == "_try_get_data" and frame.is_torch("data/dataloader.py")
        for frame in stack.frames
    )
