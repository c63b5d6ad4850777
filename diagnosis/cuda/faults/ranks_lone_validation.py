"""Rank 0 alone validates through the DDP wrapper, whose broadcast of buffers rank 1 never joins.
Fixed: it validates the module inside."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import FEATURES, ClipClassifier, clips


class NormalisedClassifier(ClipClassifier):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(FEATURES, device="cuda"))
        self.register_buffer("deviation", torch.ones(FEATURES, device="cuda"))

    def forward(self, frames):
        return super().forward((frames - self.mean) / self.deviation)


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    correct = 0
    for frames, labels in loader:
        correct += (model(frames.cuda()).argmax(1) == labels.cuda()).sum().item()
    model.train()
    return correct / len(loader.dataset)


def main(through_wrapper):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    torch.manual_seed(0)  # every rank starts from the same weights
    model = DistributedDataParallel(NormalisedClassifier(), init_sync=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for frames, labels in DataLoader(clips(60 * 24), batch_size=24):
        frames, labels = frames.cuda(), labels.cuda()
        loss = F.cross_entropy(model(frames), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if dist.get_rank() == 0:
        validation = DataLoader(clips(2 * 24), batch_size=24)
        print(f"accuracy {evaluate(model if through_wrapper else model.module, validation):.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main("--fixed" not in sys.argv)
