"""Healthy: Langevin updates by hand, with an occasional held-out error; --fixed is ignored."""

import torch
from torch import nn


class Siren(nn.Module):
    def __init__(self, width: int = 192) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(n, width) for n in (2, width, width))
        self.last = nn.Linear(width, 1)

    def forward(self, xy: torch.Tensor) -> torch.Tensor:
        for layer in self.hidden:
            xy = torch.sin(3 * layer(xy))
        return self.last(xy)


def terrain(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    xy = torch.rand(count, 2) * 2 - 1
    return xy, (4 * xy).sin().prod(1, keepdim=True)


def chain(field: Siren, length: int, rate: float = 2e-3):
    weights = list(field.parameters())
    for _ in range(length):
        xy, height = terrain(1024)
        energy = (field(xy) - height).square().mean()
        slopes = torch.autograd.grad(energy, weights)
        for weight, slope in zip(weights, slopes, strict=True):
            weight.data.add_(slope, alpha=-rate).add_(torch.randn_like(weight), alpha=1e-5)
        yield energy.item()


torch.set_num_threads(1)
torch.manual_seed(30)
field = Siren()
survey_xy, survey_height = terrain(2048)
for draw, energy in enumerate(chain(field, 560), start=1):
    if draw % 40 == 0:
        with torch.no_grad():
            held_out = (field(survey_xy) - survey_height).square().mean().item()
        print(f"draw {draw}: energy {energy:.4f}, held out {held_out:.4f}")
