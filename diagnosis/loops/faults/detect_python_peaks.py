"""Heatmap peaks are found pixel by pixel after each image; --fixed finds them by max pooling."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(10)


def find_peaks(heat):
    grid = heat.numpy()
    peaks = []
    for r in range(1, grid.shape[0] - 1):
        for c in range(1, grid.shape[1] - 1):
            if grid[r, c] >= grid[r - 1 : r + 2, c - 1 : c + 2].max():
                peaks.append([r, c])
    return peaks


def find_peaks_pooled(heat):
    best = F.max_pool2d(heat[None], 3, 1)[0]
    return ((heat[1:-1, 1:-1] >= best).nonzero() + 1).tolist()


detector = nn.Sequential(
    nn.Conv2d(1, 32, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(32, 64, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(64, 1, 1),
).eval()
decode = find_peaks_pooled if "--fixed" in sys.argv else find_peaks
slides = list(torch.rand(420, 1, 64, 64))

cell_counts = []
with torch.inference_mode():
    for slide in slides:
        heatmap = detector(slide[None])[0, 0]
        cell_counts.append(len(decode(heatmap)))
print("cells per slide:", sum(cell_counts) / len(cell_counts))
