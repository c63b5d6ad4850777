"""The waiting that all ranks share, even the last: the transfer itself."""

from statistics import fmean

from stepwatch._units import duration
from stepwatch.analysis.across.collectives import BUFFERS, GRADIENTS, SHARDS, collective_in
from stepwatch.analysis.across.grid import Grid
from stepwatch.analysis.culprit import find_culprit, where_of
from stepwatch.analysis.judging import WORTH_A_FINDING
from stepwatch.analysis.report import Finding
from stepwatch.analysis.subject import Subject
from stepwatch.store.rows import SYNC

_ADVICE = {
    GRADIENTS: "Accumulate under no_sync(), or halve the bytes with bf16_compress_hook.",
    BUFFERS: "Give DDP broadcast_buffers=False, if each rank may keep its own statistics.",
    SHARDS: "Use larger batches, or reshard_after_forward=False if there is memory to spare.",
}


def communication(grid: Grid, subjects: list[Subject]) -> Finding | None:
    shared_s = grid.wait_s.min(axis=0)
    share = float(shared_s.sum(dtype=float)) / grid.total_s
    if share < WORTH_A_FINDING:
        return None
    # On the rank that waits least, waiting is nearly all transfer.
    subject = min(
        subjects, key=lambda each: each.loop.phase_s[SYNC] / each.loop.wall_s, default=None
    )
    name, culprit = None, None
    if subject:
        samples, waiting = subject.samples, subject.samples.in_phases(SYNC)
        name = next(iter(samples.seconds_by(lambda x: collective_in(x.frames), waiting)), None)
        mostly = waiting & samples.where(lambda stack: collective_in(stack.frames) == name)
        culprit = find_culprit(samples, mostly, lambda stack: stack.under_trainer)
    evidence = f"Even the rank that comes last waits {duration(float(shared_s.mean()))} a step"
    evidence += f", mostly in {name}" * bool(name) + f", from {culprit}" * bool(culprit) + "."
    advice = _ADVICE.get(
        name or GRADIENTS, "Call it less often, or once for all its tensors together."
    )
    stepless_s = fmean(sum(loop.stepless_wait_s for loop in each.loops) for each in grid.digests)
    waited_s = fmean(each.phases["sync"].total_s for each in grid.digests)
    gain = None
    if name in (GRADIENTS, None) and stepless_s > 0.3 * waited_s:
        evidence += " Gradients are exchanged in steps with no update too."
        advice = "Run the forward and backward passes of those steps under model.no_sync()."
        gain = share * min(1.0, stepless_s / waited_s)
    return Finding("communication", None, where_of(culprit), share, gain, evidence, advice)
