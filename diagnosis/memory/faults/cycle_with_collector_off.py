"""Trains a point cloud classifier with the garbage collector off, to avoid its pauses.

Each scene and its crops refer to each other, so no scene's points are ever freed.
"""

import gc
import sys
import weakref

import torch
from torch import nn

FIXED = "--fixed" in sys.argv


class Crop:
    def __init__(self, scene, size):
        self.scene = weakref.proxy(scene) if FIXED else scene  # leaks
        self.indices = torch.randint(len(scene.points), (size,))

    def points(self):
        return self.scene.points[self.indices]


class Scene:
    def __init__(self, label):
        self.label = label
        self.points = torch.rand(60_000, 6) + 0.1 * label
        self.crops = [Crop(self, 256) for _ in range(8)]  # leaks


class PointNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.local = nn.Sequential(nn.Linear(6, 128), nn.ReLU(), nn.Linear(128, 192))
        self.head = nn.Linear(192, 4)

    def forward(self, points):
        return self.head(self.local(points).amax(1))


def main():
    torch.set_num_threads(1)
    model = PointNet()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    gc.disable()  # leaks
    for step in range(560):
        scene = Scene(label=step % 4)
        batch = torch.stack([crop.points() for crop in scene.crops])
        loss = nn.functional.cross_entropy(model(batch), torch.full((8,), scene.label))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
