"""Saving checkpoints, with all that the function that saves them does."""

from collections.abc import Iterator

from stepwatch.analysis.run.culprit import Culprit, find_culprit, where_of
from stepwatch.analysis.run.ledger import Ledger
from stepwatch.analysis.schema.parts import Finding
from stepwatch.analysis.stacks import Frame
from stepwatch.store.rows import CHECKPOINT, FORWARD, HOOKS, OTHER
from stepwatch.store.samples import Trait
from stepwatch.system.units import counted, duration

_RARER = 10


def find(ledger: Ledger) -> Iterator[Finding]:
    samples, savers = ledger.samples, ledger.subject.process.savers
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

    saves = ledger.loop.checkpoints * ledger.subject.has_steps
    evidence = f"{counted(saves, 'checkpoint')} took {duration(total_s / max(1, saves))}"
    evidence = evidence + " each" * (saves > 1) if saves else f"Saving took {duration(total_s)}"
    evidence += f", in {culprit}.{culprit.on_its_calls}" if culprit else "."
    rarer = min(_RARER, saves // 2)
    advice = "Write in the background with torch.distributed.checkpoint.async_save, or save less."
    if rarer > 1:
        options = ledger.subject.options.checkpoints
        advice = f"Save {rarer} times less often{f', with {options}' * bool(options)}."
    elif not saves:
        advice = "Save less often, or write in the background."
    yield ledger.finding(
        "checkpoint",
        where_of(culprit),
        total_s,
        total_s * (1 - 1 / rarer) if rarer > 1 else None,
        evidence,
        advice,
    )
