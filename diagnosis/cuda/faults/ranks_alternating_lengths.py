"""The longer batch alternates between the ranks, so each waits for the other in turn.
Fixed: both take their long batches on the same steps."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, device_batches


def main(staggered):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    torch.manual_seed(0)  # every rank starts from the same weights
    model = DistributedDataParallel(ClipClassifier(), init_sync=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    lengths = [device_batches(25, 16, frames=48), device_batches(25, 16, frames=160)]
    offset = dist.get_rank() if staggered else 0
    losses = []
    for step in range(50):
        frames, labels = lengths[(step + offset) % 2][step // 2]
        loss = F.cross_entropy(model(frames), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"mean loss {sum(losses) / len(losses):.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main("--fixed" not in sys.argv)
