"""A loader that starts and stops its workers for every pass."""

from collections.abc import Iterator

import numpy as np

from stepwatch.analysis.findings._advice import Advice, edit, option
from stepwatch.analysis.findings._kind import Cause, Check, Kind
from stepwatch.analysis.run.culprit import find_culprit, where_of
from stepwatch.analysis.run.ledger import Ledger
from stepwatch.analysis.stacks import Stack
from stepwatch.store.rows import DATA, PHASES
from stepwatch.system.units import counted, duration

_IN_OWN_CODE = 0.4  # of a start, from which what the workers first run is named, and not the loop


def detect(ledger: Ledger) -> Iterator[Cause]:
    repeats, loader = ledger.worker_starts[1:], ledger.data.loader
    added_s = {step: seconds for each in repeats for step, seconds in each.items()}
    total_s = sum(added_s.values())
    if not (repeats and loader) or total_s < ledger.floor_s:
        return
    samples, workers = ledger.samples, ledger.data.workers
    starting_s = workers.starting_s
    in_own_code = starting_s >= _IN_OWN_CODE * total_s / len(repeats)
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
    share, names = ledger.share(total_s), ledger.data.options
    keep = option(f"{names.loader_prefix}persistent_workers", False, True, saving_share=share)
    advice: Advice = [f"Give {names.loader} ", keep, "."]
    if loader.is_persistent:
        words = "Build the DataLoader once, outside the loop, so that its workers are kept."
        advice = [edit(words, saving_share=share)]
    elif not ledger.data.process.trainer:
        advice = [*advice[:-1], ", and ", edit("build it once, outside the loop.")]
    yield Cause(where_of(culprit), share, evidence, advice)


def _outside_loader(stack: Stack) -> Stack | None:
    return None if stack.in_fetch else stack


KIND = Kind(
    name="loader_startup",
    title="Starting loader workers",
    checks=[
        Check(
            Ledger,
            detect,
            when="Workers are started anew for each pass",
            saving="Every start and stop after the first",
        )
    ],
    phases=[DATA],
    advises_a_straggler=True,
    needs_whole_run=lambda loops: True,
)
