"""Counts reads of a loader subclass's attributes, and of its dataset's and sampler's lengths."""

# group: objects

import collections

import _tiny
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

reads = collections.Counter()


class Remote(Dataset):
    def __len__(self):
        reads["len(dataset)"] += 1
        return 80

    def __getitem__(self, index):
        reads["item"] += 1
        return torch.full([8], index / 80)


class Backwards(Sampler):
    def __len__(self):
        reads["len(sampler)"] += 1
        return 80

    def __iter__(self):
        return reversed(range(80))


class Spied(DataLoader):
    def __getattribute__(self, name):
        reads[name] += 1
        return super().__getattribute__(name)


model, optimizer = _tiny.setup()
loader = Spied(Remote(), batch_size=4, sampler=Backwards())
for _ in range(2):
    for batch in loader:
        _tiny.train_on(model, optimizer, batch)
for name, count in sorted(reads.items()):
    print(name, count)
