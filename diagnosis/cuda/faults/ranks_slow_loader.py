"""Rank 1 reads its clips from a remote disk, and rank 0 waits for it. Fixed: both read locally."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips


class Shard(Dataset):
    def __init__(self, count, remote):
        self.clips = clips(count)
        self.remote = remote

    def __len__(self):
        return len(self.clips)

    def read_remote(self, index):
        time.sleep(0.004)
        return self.clips[index]

    def __getitem__(self, index):
        return self.read_remote(index) if self.remote else self.clips[index]


def main(has_remote_disk):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    torch.manual_seed(0)  # every rank starts from the same weights
    model = DistributedDataParallel(ClipClassifier(), init_sync=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    shard = Shard(50 * 16, remote=has_remote_disk and dist.get_rank() == 1)
    for frames, labels in DataLoader(shard, batch_size=16):
        frames, labels = frames.cuda(), labels.cuda()
        loss = F.cross_entropy(model(frames), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"final loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main("--fixed" not in sys.argv)
