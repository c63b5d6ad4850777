"""Two equal ranks, whose all-reduce is short and mostly behind the backward pass."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    torch.manual_seed(0)  # every rank starts from the same weights
    model = DistributedDataParallel(ClipClassifier(), init_sync=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    dataset = clips(2 * 45 * 12, frames=256)
    for frames, labels in DataLoader(dataset, batch_size=12, sampler=DistributedSampler(dataset)):
        frames, labels = frames.cuda(), labels.cuda()
        loss = F.cross_entropy(model(frames), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"final loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
