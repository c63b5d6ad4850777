"""Gradients cross a modest link on every accumulated batch. Fixed: no_sync until the last."""

import contextlib
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, device_batches

ACCUMULATE = 4


def main(always_sync):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    torch.manual_seed(0)  # every rank starts from the same weights
    model = DistributedDataParallel(ClipClassifier(), init_sync=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for index, (frames, labels) in enumerate(device_batches(42 * ACCUMULATE, 6), 1):
        updating = index % ACCUMULATE == 0
        with contextlib.nullcontext() if updating or always_sync else model.no_sync():
            loss = F.cross_entropy(model(frames), labels) / ACCUMULATE
            loss.backward()
        if updating:
            optimizer.step()
            optimizer.zero_grad()
    print(f"final loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main("--fixed" not in sys.argv)
