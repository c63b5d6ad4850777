"""Each step exchanges 270 MB of gradients, which takes longer than its backward pass on a slow
link. The link's speed is a setting of the emulator, and the twin differs only in that."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, device_batches


def main():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    torch.manual_seed(0)  # every rank starts from the same weights
    model = DistributedDataParallel(ClipClassifier(), init_sync=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    losses = []
    for frames, labels in device_batches(45, 24):
        loss = F.cross_entropy(model(frames), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"mean loss {sum(losses) / len(losses):.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
