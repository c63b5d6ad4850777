"""Catches an exception from a loader's worker, abandons an epoch, and counts the workers left."""

# group: processes

import multiprocessing

import _tiny
import torch


class Shards(torch.utils.data.IterableDataset):
    def __init__(self, corrupt):
        self.corrupt = corrupt

    def __iter__(self):
        for number in range(100):
            if number == self.corrupt:
                raise OSError("corrupt shard")
            yield torch.full([4, 8], number / 100 + torch.utils.data.get_worker_info().id)


def epoch(corrupt):
    for number, batch in enumerate(
        torch.utils.data.DataLoader(
            Shards(corrupt), None, num_workers=2, multiprocessing_context="fork"
        )
    ):
        _tiny.train_on(model, optimizer, batch)
        if number == 20:
            break


model, optimizer = _tiny.setup()
epoch(None)
print("workers after the break", len(multiprocessing.active_children()))
try:
    epoch(10)
except OSError as error:
    print(error)
_tiny.print_weights(model)
