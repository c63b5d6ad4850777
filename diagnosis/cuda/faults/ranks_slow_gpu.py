"""Rank 1's GPU is 1.6 times slower, by a setting of the emulator. Fixed: the GPUs are equal."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, device_batches


def main(throttled):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    torch.manual_seed(0)  # every rank starts from the same weights
    model = DistributedDataParallel(ClipClassifier(), init_sync=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    if throttled and dist.get_rank() == 1:
        os.environ["EMULATED_GPU_SLOWDOWN"] = "1.6"
    losses = []
    for frames, labels in device_batches(50, 26):
        loss = F.cross_entropy(model(frames), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"mean loss {sum(losses) / len(losses):.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main("--fixed" not in sys.argv)
