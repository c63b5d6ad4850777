"""Saving checkpoints, with all that the function that saves them does."""

from collections.abc import Iterator

from stepwatch.analysis.findings._advice import Advice, edit, either, option
from stepwatch.analysis.findings._kind import Cause, Check, Kind
from stepwatch.analysis.run.culprit import Culprit, find_culprit, where_of
from stepwatch.analysis.run.ledger import Ledger
from stepwatch.analysis.schema.parts import Scaled
from stepwatch.analysis.stacks import Frame
from stepwatch.store.rows import CHECKPOINT, FORWARD, HOOKS, OTHER
from stepwatch.store.samples import Trait
from stepwatch.system.units import counted, duration

_RARER = 10  # times at most. Beyond that little more is saved, and a crash loses more
_ENOUGH_SAVES = 3  # in a stretch of the run, for their share of it to hold for the whole


def detect(ledger: Ledger) -> Iterator[Cause]:
    samples, savers = ledger.samples, ledger.data.process.savers
    helpers = {each.function for each in savers if ledger.left_s[CHECKPOINT]}
    helpers |= {  # that write a state_dict with no help from torch
        frame.function
        for stack in samples.stacks
        for frame in stack.own
        if frame.function.traits & Trait.SAVES_STATE
    }
    helpers -= ledger.activity.spine
    around = samples.in_phases(FORWARD, HOOKS, OTHER) & samples.where(
        lambda stack: any(frame.function in helpers for frame in stack.own) and not stack.in_model
    )
    # Lightning's callback also deletes older ones.
    around |= samples.in_phases(HOOKS) & samples.where(
        lambda stack: any(
            x.function.name.endswith("_checkpoint") for x in stack.under_trainer.frames
        )
    )
    total_s = ledger.phase_cost_s(CHECKPOINT) + ledger.cost_s(around)
    if total_s < ledger.floor_s:
        return
    culprit = find_culprit(samples, around | samples.in_phases(CHECKPOINT))
    if not culprit and len(savers) == 1:
        culprit = Culprit(Frame(savers[0].function, savers[0].line, ""), 1.0)
    ledger.take(around)
    ledger.take_phase(CHECKPOINT)

    saves = ledger.loop.checkpoints * ledger.data.has_steps
    evidence = f"{counted(saves, 'checkpoint')} took {duration(total_s / max(1, saves))}"
    evidence = evidence + " each" * (saves > 1) if saves else f"Saving took {duration(total_s)}"
    evidence += f", in {culprit}.{culprit.on_its_calls}" if culprit else "."
    yield Cause(where_of(culprit), ledger.share(total_s), evidence, _advice(ledger, saves, total_s))


def _advice(ledger: Ledger, saves: int, total_s: float) -> Advice:
    if not saves:
        return [edit("Save less often, or write in the background.")]
    if (rarer := min(_RARER, saves // 2)) <= 1:  # which leaves the run two checkpoints
        words = (
            "Write in the background with torch.distributed.checkpoint.async_save, or save less."
        )
        return [edit(words)]
    names, words = ledger.data.options, f"Save {rarer} times less often"
    gain = ledger.share(total_s * (1 - 1 / rarer))
    if not names.checkpoints:
        return [edit(words, saving_share=gain), "."]
    intervals = [
        option(each, None, Scaled(rarer), "{setting}", saving_share=gain)
        for each in names.checkpoints
    ]
    owner = f"{names.checkpointer}'s " * bool(names.checkpointer)
    return [f"{words}, with {owner}", *either(intervals), "."]


KIND = Kind(
    name="checkpoint",
    title="Checkpoints",
    checks=[
        Check(
            Ledger,
            detect,
            when="Saving is slow, with whatever else the function that saves does. So is a "
            "function that writes a `state_dict` by itself",
            saving="All of it",
        )
    ],
    phases=[CHECKPOINT, OTHER],
    needs_whole_run=lambda loops: sum(each.checkpoints for each in loops) < _ENOUGH_SAVES,
)
