"""The waiting that all ranks share, even the last: the transfer itself."""

from statistics import fmean

from stepwatch.analysis.ranks.collectives import BUFFERS, GRADIENTS, SHARDS, collective_in
from stepwatch.analysis.ranks.grid import RankStepGrid
from stepwatch.analysis.run.culprit import find_culprit, where_of
from stepwatch.analysis.run.loop import Mask
from stepwatch.analysis.run.loop_data import LoopData
from stepwatch.analysis.run.samples import Samples
from stepwatch.analysis.savings import WORTH_A_FINDING, saving
from stepwatch.analysis.schema.parts import Finding
from stepwatch.store.rows import SYNC, SliceFlag
from stepwatch.system.units import duration

_ADVICE = {
    GRADIENTS: "Accumulate under no_sync(), or halve the bytes with bf16_compress_hook.",
    BUFFERS: "Give DDP broadcast_buffers=False, if each rank may keep its own statistics.",
    SHARDS: "Use larger batches, or reshard_after_forward=False if there is memory to spare.",
}


def communication(grid: RankStepGrid, subjects: list[LoopData]) -> Finding | None:
    shared_s = grid.wait_s.min(axis=0)
    share = saving(shared_s.sum(dtype=float) / grid.total_s)
    if share < WORTH_A_FINDING:
        return None
    # On the rank that waits least, waiting is nearly all transfer.
    subject = min(subjects, key=lambda each: each.paced_s[SYNC] / each.loop.wall_s, default=None)
    name, culprit = None, None
    if subject:
        samples, waiting = _waiting(subject)
        name = next(iter(samples.seconds_by(lambda x: collective_in(x.frames), waiting)), None)
        name = GRADIENTS if _share_in_backward(subject) > 0.5 and name != SHARDS else name
        mostly = waiting & samples.where(lambda stack: collective_in(stack.frames) == name)
        culprit = find_culprit(samples, mostly, lambda stack: stack.under_trainer)
    evidence = f"Even the rank that comes last waits {duration(float(shared_s.mean()))} a step"
    evidence += f", mostly in {name}" * bool(name) + f", from {culprit}" * bool(culprit) + "."
    is_own = name is None and subject and subject.device and subject.device.timeline.knows_backlog
    advice = _ADVICE.get(
        "" if is_own else name or GRADIENTS,
        "Call it less often, or once for all its tensors together.",
    )
    stepless_s = fmean(sum(loop.stepless_wait_s for loop in each.loops) for each in grid.digests)
    phases = [each.phases["sync"] for each in grid.digests]
    waited_s = fmean(x.total_s if x.device_s is None else x.device_s for x in phases)
    gain = None
    if name in (GRADIENTS, None) and not is_own and stepless_s > 0.3 * waited_s:
        evidence += " Gradients are exchanged in steps with no update too."
        advice = "Run the forward and backward passes of those steps under model.no_sync()."
        gain = share * min(1.0, stepless_s / waited_s)
    return Finding("communication", None, where_of(culprit), share, gain, evidence, advice)


def _waiting(subject: LoopData) -> tuple[Samples, Mask]:
    """The host only queues a device's collectives, so its samples say where, but not how long."""
    samples = subject.device.cover.samples if subject.device else subject.samples
    waiting = samples.in_phases(SYNC)
    if subject.device and _share_in_backward(subject) <= 0.5:
        waiting &= samples.where(lambda stack: collective_in(stack.frames) != GRADIENTS)
    return samples, waiting


def _share_in_backward(subject: LoopData) -> float:
    """Of the device's waiting for other ranks."""
    if not subject.device or not subject.paced_s[SYNC]:
        return 0.0
    timeline = subject.device.timeline
    in_backward = timeline.slices.has(SliceFlag.IN_BACKWARD)
    return float(
        timeline.by_phase(timeline.slices.device_s * in_backward)[SYNC] / subject.paced_s[SYNC]
    )
