"""Healthy: self-supervision against a no_grad moving-average twin; --fixed is ignored."""

from copy import deepcopy

import torch
from torch import nn


class Bootstrap(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.online = nn.Sequential(nn.Linear(96, 256), nn.GELU(), nn.Linear(256, 128))
        self.twin = deepcopy(self.online).requires_grad_(False)
        self.predictor = nn.Sequential(
            nn.Linear(128, 768), nn.BatchNorm1d(768), nn.GELU(), nn.Linear(768, 128)
        )

    def forward(self, masked: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            aim = self.twin(whole)
        return 1 - torch.cosine_similarity(self.predictor(self.online(masked)), aim).mean()

    @torch.no_grad()
    def follow(self) -> None:
        for old, new in zip(self.twin.parameters(), self.online.parameters(), strict=True):
            old.lerp_(new, 0.01)


def views(table: torch.Tensor, passes: int):
    for _ in range(passes):
        for rows in torch.randperm(len(table)).split(384):
            whole = table[rows]
            yield whole * (torch.rand(96) > 0.3), whole


def pretrain() -> None:
    pair = Bootstrap()
    adamw = torch.optim.AdamW([p for p in pair.parameters() if p.requires_grad], lr=1e-3)
    for masked, whole in views(torch.randn(3840, 96), passes=40):
        distance = pair(masked, whole)
        distance.backward()
        adamw.step()
        adamw.zero_grad()
        pair.follow()
    print(f"cosine distance {distance.item():.3f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(31)
    pretrain()
