"""Images are rotated at a large size, and each step waits on a dashboard. Fixed: no rotation."""

import random
import sys
import time

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset


def random_rotation(image):
    return (
        image.resize((112, 112))
        .rotate(random.uniform(-20, 20), Image.Resampling.BICUBIC)
        .resize((32, 32))
    )


class Scans(Dataset):
    def __init__(self, augment):
        self.augment = augment
        self.image = Image.effect_noise((32, 32), 40)

    def __len__(self):
        return 24 * 140

    def __getitem__(self, index):
        image = random_rotation(self.image) if self.augment else self.image
        return np.asarray(image, np.float32)[None] / 255, index % 2


def notify_dashboard(loss):
    time.sleep(0.006)
    return loss


def main():
    torch.set_num_threads(1)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, 2),
        nn.Flatten(),
        nn.Linear(32 * 225, 2),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for scans, labels in DataLoader(Scans("--fixed" not in sys.argv), batch_size=24):
        loss = F.cross_entropy(model(scans), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        notify_dashboard(loss.item())


if __name__ == "__main__":
    main()
