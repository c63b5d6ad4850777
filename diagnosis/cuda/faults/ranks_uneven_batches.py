"""Rank 1 runs out of batches after step 60 and leaves, and rank 0 waits for it for good.
Fixed: the same batches are split evenly."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips


def main(shard_batches):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    torch.manual_seed(0)  # every rank starts from the same weights
    model = DistributedDataParallel(ClipClassifier(), init_sync=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    losses = []
    for frames, labels in DataLoader(clips(shard_batches[dist.get_rank()] * 24), batch_size=24):
        frames, labels = frames.cuda(), labels.cuda()
        loss = F.cross_entropy(model(frames), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"mean loss {sum(losses) / len(losses):.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main((70, 70) if "--fixed" in sys.argv else (80, 60))
