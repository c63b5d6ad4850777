"""More of the run's own threads than it has cores."""

import math
from collections.abc import Iterator

from stepwatch.analysis.findings._advice import manual, option
from stepwatch.analysis.findings._kind import Cause, Check, Kind
from stepwatch.analysis.run.ledger import Ledger
from stepwatch.analysis.run.loop import MODEL_WORK
from stepwatch.store.samples import State
from stepwatch.system.units import counted

_CROWDED = 0.35  # of the loop spent waiting, from which a thread costs more than it gives
_ALL_IN_USE = 0.8  # of the cores. With more to spare, other programs are what it waits for
_BUSY_WORKERS = 0.5  # cores, from which their work is the cause, and the finding is `input`


def detect(ledger: Ledger) -> Iterator[Cause]:
    data, samples, wall_s = ledger.data, ledger.samples, ledger.loop.wall_s
    cores, threads = data.cores, data.torch_threads
    if not (cores and threads) or data.device:
        return
    workers = data.loader.workers if data.loader else 0
    worker_cores = (data.growth_in_loop("worker_cpu_s") or 0.0) / wall_s
    used = (data.growth_in_loop("cpu_s") or 0.0) / wall_s + worker_cores
    with_workers = (
        workers and threads > 1 and threads + workers > cores and used > _ALL_IN_USE * cores
    )
    if not (
        threads > math.ceil(cores)
        or (with_workers and worker_cores < _BUSY_WORKERS and ledger.queued_s > _CROWDED * wall_s)
        or (cores < 1 and data.ranks_on_host > 1)
    ):
        return

    # It also sleeps while its other threads wait for their turn.
    computing = samples.in_phases(*MODEL_WORK) & ~ledger.activity.plain
    asleep = computing & samples.in_state(State.BLOCKED) & ~samples.in_state(State.GIL_HELD)
    total_s = ledger.queued_s + (samples.seconds(asleep) if data.ranks_on_host == 1 else 0.0)
    if total_s < ledger.floor_s:
        return
    ledger.queued_s = 0.0
    ledger.dilute(total_s)

    fitting = max(1, math.floor(cores) - min(workers, max(1, math.ceil(worker_cores))))
    beside = f", beside {counted(workers, 'loader worker')}," if workers else ""
    shared = f" for each of {data.ranks_on_host} ranks" * (data.ranks_on_host > 1)
    evidence = (
        f"torch runs {counted(threads, 'thread')}{beside} on {counted(round(cores, 1), 'core')}"
        f"{shared}. Training waits {ledger.per_step(total_s)} for its turn on them."
    )
    share = ledger.share(total_s)
    advice = manual(
        "Give the job more cores, or run fewer ranks on this machine.", changes_results=True
    )
    if fitting < threads:
        words = "Call {setting}({value}), or set OMP_NUM_THREADS={value}."
        advice = option("torch.set_num_threads", threads, fitting, words, saving_share=share)
    yield Cause(None, share, evidence, [advice])


KIND = Kind(
    name="oversubscription",
    title="More threads than cores",
    checks=[
        Check(
            Ledger,
            detect,
            when="torch's threads, with the workers and the other ranks, outnumber the cores",
            saving="The training thread's wait for a core",
        )
    ],
)
