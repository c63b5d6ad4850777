"""At each step one rank or the other gets the long clips. Fixed: the same frames, split evenly."""

import random
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

FRAMES_PER_STEP = 2048


class Batches(Dataset):
    def __init__(self, uneven):
        self.audio = torch.randn(16, 8, FRAMES_PER_STEP)
        # Seeded alike on both ranks, so that their lengths add up to a step's frames.
        shared = random.Random(0)
        cuts = [shared.choice((128, 256, 1792, 1920)) if uneven else 1024 for _ in range(56)]
        self.lengths = [FRAMES_PER_STEP - cut if dist.get_rank() else cut for cut in cuts]

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return self.audio[:, :, : self.lengths[index]].contiguous()


def main(uneven):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    net = nn.Sequential(
        nn.Conv1d(8, 32, 9, padding=4),
        nn.ReLU(),
        nn.Conv1d(32, 32, 9, padding=4),
        nn.ReLU(),
        nn.Conv1d(32, 8, 9, padding=4),
    )
    model = DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for clips in DataLoader(Batches(uneven), batch_size=None):
        loss = F.mse_loss(model(clips), clips)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()
    # Gloo's threads abort the process if they are still freeing tensors when Python exits.
    time.sleep(0.2)


if __name__ == "__main__":
    main("--fixed" not in sys.argv)
