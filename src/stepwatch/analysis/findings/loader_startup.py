"""A loader that starts and stops its workers for every pass."""

from collections.abc import Iterator

import numpy as np

from stepwatch.analysis.run.culprit import find_culprit, where_of
from stepwatch.analysis.run.ledger import Ledger
from stepwatch.analysis.schema.parts import Finding
from stepwatch.analysis.stacks import Stack
from stepwatch.store.rows import DATA, PHASES
from stepwatch.system.units import counted, duration


def find(ledger: Ledger) -> Iterator[Finding]:
    repeats, loader = ledger.worker_starts[1:], ledger.subject.loader
    added_s = {step: seconds for each in repeats for step, seconds in each.items()}
    total_s = sum(added_s.values())
    if not (repeats and loader) or total_s < ledger.floor_s:
        return
    samples, workers = ledger.samples, ledger.subject.workers
    starting_s = workers.starting_s
    in_own_code = starting_s >= 0.4 * total_s / len(repeats)
    waiting = samples.in_phases(DATA) & np.isin(samples.step, list(added_s))
    if in_own_code:
        culprit = find_culprit(workers.samples, workers.starting)
    else:
        culprit = find_culprit(samples, waiting, _outside_loader)

    ledger.take_known(waiting, np.eye(len(PHASES))[DATA] * total_s)
    ledger.step_s[list(added_s), DATA] -= list(added_s.values())

    evidence = (
        f"The loader started its {counted(loader.workers, 'worker')} anew "
        f"{counted(len(repeats), 'time')}, which took {duration(total_s / len(repeats))} each time."
    )
    if in_own_code and culprit:
        evidence += f" Each spends {duration(starting_s)} before its first batch, in {culprit}."
    advice = "Give the DataLoader persistent_workers=True, and build it once, outside the loop."
    if ledger.subject.process.trainer:
        names = ledger.subject.options
        advice = f"Give {names.loader} {names.loader_prefix}persistent_workers=True."
    if loader.is_persistent:
        advice = "Build the DataLoader once, outside the loop, so that its workers are kept."
    yield ledger.finding("loader_startup", where_of(culprit), total_s, total_s, evidence, advice)


def _outside_loader(stack: Stack) -> Stack | None:
    return None if stack.in_fetch else stack
