"""More of the run's own threads than it has cores."""

import math
from collections.abc import Iterator

from stepwatch.analysis.run.ledger import Ledger
from stepwatch.analysis.schema.parts import Finding
from stepwatch.store.rows import BACKWARD, FORWARD, OPTIMIZER
from stepwatch.store.samples import State
from stepwatch.system.units import counted

_CROWDED = 0.35  # of the loop spent waiting, from which a thread costs more than it gives
_BUSY_WORKERS = 0.5  # cores, from which their work is the cause, and the finding is `input`


def find(ledger: Ledger) -> Iterator[Finding]:
    subject, samples, wall_s = ledger.subject, ledger.samples, ledger.loop.wall_s
    cores, threads = subject.cores, subject.torch_threads
    if not (cores and threads) or subject.device:
        return
    workers = subject.loader.workers if subject.loader else 0
    worker_cores = (subject.growth_in_loop("worker_cpu_s") or 0.0) / wall_s
    used = (subject.growth_in_loop("cpu_s") or 0.0) / wall_s + worker_cores
    with_workers = workers and threads > 1 and threads + workers > cores and used > 0.8 * cores
    if not (
        threads > math.ceil(cores)
        or (with_workers and worker_cores < _BUSY_WORKERS and ledger.queued_s > _CROWDED * wall_s)
        or (cores < 1 and subject.ranks_on_host > 1)
    ):
        return

    # It also sleeps while its other threads wait for their turn.
    computing = samples.in_phases(FORWARD, BACKWARD, OPTIMIZER) & ~ledger.activity.plain
    asleep = computing & samples.in_state(State.BLOCKED) & ~samples.in_state(State.GIL_HELD)
    total_s = ledger.queued_s + (samples.seconds(asleep) if subject.ranks_on_host == 1 else 0.0)
    if total_s < ledger.floor_s:
        return
    ledger.queued_s = 0.0
    ledger.dilute(total_s)

    fitting = max(1, math.floor(cores) - min(workers, max(1, math.ceil(worker_cores))))
    beside = f", beside {counted(workers, 'loader worker')}," if workers else ""
    shared = f" for each of {subject.ranks_on_host} ranks" * (subject.ranks_on_host > 1)
    can_fit = fitting < threads
    yield ledger.finding(
        "oversubscription",
        None,
        total_s,
        total_s if can_fit else None,
        f"torch runs {counted(threads, 'thread')}{beside} on {counted(round(cores, 1), 'core')}"
        f"{shared}. Training waits {ledger.per_step(total_s)} for its turn on them.",
        f"Call torch.set_num_threads({fitting}), or set OMP_NUM_THREADS={fitting}."
        if can_fit
        else "Give the job more cores, or run fewer ranks on this machine.",
    )
