"""Checks what stepwatch says that a batch's hand-over costs, against real loaders.

Each kind of batch is recorded with no worker, where the cost is estimated, and with one, where it
is measured. The truth is the CPU time that a worker adds on either side, with nothing recording.
The measured cost leaves out the part that grows with the bytes, as `handover_s` explains.
"""

import resource
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

import stepwatch
from stepwatch.analysis.run.discovery import find_ranks
from stepwatch.analysis.run.handover import handover_s
from stepwatch.analysis.run.loop_data import gather_loop_data
from stepwatch.analysis.run.resources import machine_slowness
from stepwatch.store.reader import read_run

BATCH_SIZE = 16
# Tensors in a batch, values in a sample of each, and batches.
KINDS = [(1, 16, 250), (2, 16, 200), (12, 16, 80), (2, 2**13, 150), (1, 2**18, 50)]


class Samples(Dataset):
    def __init__(self, tensors: int, values: int, batches: int, wait_s: float = 0) -> None:
        self.sample, self.batches, self.wait_s = (torch.ones(values),) * tensors, batches, wait_s

    def __len__(self) -> int:
        return self.batches * BATCH_SIZE

    def __getitems__(self, indices: list[int]) -> list[tuple[torch.Tensor, ...]]:
        if self.wait_s:
            time.sleep(self.wait_s)
        return [self.sample] * len(indices)


def children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def train(samples: Samples, workers: int) -> tuple[float, float, float]:
    """The CPU time of the fetches, of the loop with them, and of the worker."""
    weight, worker_s = torch.ones(1, requires_grad=True), children_cpu_s()
    batches = iter(DataLoader(samples, BATCH_SIZE, num_workers=workers))
    fetching_s, start_s = 0.0, time.process_time()
    for _ in range(samples.batches):
        before_s = time.process_time()
        batch = next(batches)
        fetching_s += time.process_time() - before_s
        (weight * sum(each.sum() for each in batch)).backward()
    loop_s = time.process_time() - start_s
    del batches
    return fetching_s, loop_s, children_cpu_s() - worker_s


def said(samples: Samples, workers: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        with stepwatch.profile(out := Path(folder, "run"), quiet=True):
            train(samples, workers)
        run = read_run(out)
    (data,) = gather_loop_data(run, find_ranks(run.processes), [None])
    return handover_s(data), machine_slowness(data.process)


def main() -> None:
    torch.set_num_threads(1)
    start_s = min(train(Samples(1, 1, 1), 1)[2] for _ in range(3))
    print("tensors      MB | sending receiving | estimated measured (ms) | slowness")
    for tensors, values, batches in KINDS:
        making_s, alone_s, _ = train(Samples(tensors, values, batches), 0)
        _, helped_s, worker_s = train(Samples(tensors, values, batches), 1)
        sending_ms = (worker_s - start_s - making_s) / batches * 1e3
        receiving_ms = (helped_s - alone_s + making_s) / batches * 1e3
        slow = Samples(tensors, values, batches, wait_s=0.008)  # as where workers are advised
        (estimated_s, slowness), (measured_s, _) = said(slow, 0), said(slow, 1)
        print(
            f"{tensors:7} {tensors * values * BATCH_SIZE * 4 / 1e6:7.2f} | {sending_ms:7.2f} "
            f"{receiving_ms:9.2f} | {estimated_s * 1e3:9.2f} {measured_s * 1e3:8.2f}      | "
            f"{slowness:8.2f}"
        )


if __name__ == "__main__":
    main()
