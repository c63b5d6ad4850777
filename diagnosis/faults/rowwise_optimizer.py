"""A custom optimizer normalises gradients row by row. Fixed: all rows at once."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class RowNormSGD(torch.optim.Optimizer):
    def __init__(self, params, vectorised):
        super().__init__(params, {"lr": 1e-3})
        self.vectorised = vectorised

    def update_rows(self, weight, grad, lr):
        for i in range(len(weight)):
            weight[i] -= lr * grad[i] / (grad[i].norm() + 1e-8)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if self.vectorised or p.ndim == 1:
                    p.addcdiv_(p.grad, p.grad.norm(dim=-1, keepdim=True) + 1e-8, value=-group["lr"])
                else:
                    self.update_rows(p, p.grad, group["lr"])


if __name__ == "__main__":
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
    optimizer = RowNormSGD(model.parameters(), "--fixed" in sys.argv)
    loader = DataLoader(torch.randn(4 * 50, 384, 256), batch_size=4)
    for _epoch in range(3):
        for points in loader:
            optimizer.zero_grad()
            F.mse_loss(model(points), points).backward()
            optimizer.step()
