"""Gradient quantiles are taken with torch between backward and the update. Fixed: not taken."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def gradient_summary(model):
    summary = {}
    for name, parameter in model.named_parameters():
        summary[name] = parameter.grad.abs().quantile(0.99).item()
    return summary


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--fixed", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    model = nn.Sequential(
        nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 128)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    summaries = []
    for tiles in DataLoader(torch.randn(8 * 200, 128, 128), batch_size=8):
        optimizer.zero_grad()
        F.mse_loss(model(tiles), tiles).backward()
        if not args.fixed:
            summaries.append(gradient_summary(model))
        optimizer.step()


if __name__ == "__main__":
    main()
