"""Healthy: one LSTM per held-out site, with only trivial set-up each time; --fixed is ignored."""

from statistics import fmean

import torch
from sklearn.model_selection import LeaveOneGroupOut
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset


class StayLength(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.memory = nn.LSTM(10, 96, num_layers=2, batch_first=True)
        self.days = nn.Linear(96, 1)

    def forward(self, vitals: torch.Tensor) -> torch.Tensor:
        return self.days(self.memory(vitals)[0][:, -1])[:, 0]


class Regressor:
    def fit(self, patients: Subset) -> "Regressor":
        self.net = StayLength()
        nadam = torch.optim.NAdam(self.net.parameters())
        for _ in range(4):
            for vitals, days in DataLoader(patients, batch_size=32, shuffle=True):
                nn.functional.mse_loss(self.net(vitals), days).backward()
                nadam.step()
                nadam.zero_grad()
        return self

    @torch.inference_mode()
    def score(self, patients: Subset) -> float:
        self.net.eval()
        return fmean((self.net(v) - d).abs().mean().item() for v, d in DataLoader(patients, 64))


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(29)
    charts = torch.randn(512, 36, 10)
    cohort = TensorDataset(charts, charts[:, -6:, 0].sum(1))
    sites = [i % 4 for i in range(512)]
    for inside, outside in LeaveOneGroupOut().split(sites, groups=sites):
        error = Regressor().fit(Subset(cohort, inside)).score(Subset(cohort, outside))
        print(f"site {sites[outside[0]]}: MAE {error:.3f}")
