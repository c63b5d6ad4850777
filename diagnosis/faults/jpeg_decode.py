"""Every sample is decoded from a JPEG far larger than the model needs. Fixed: decoded once."""

import io
import sys

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.set_num_threads(1)


def decode(blob):
    image = Image.open(io.BytesIO(blob)).convert("RGB").resize((32, 32))
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


class Photos(Dataset):
    def __init__(self, cached):
        self.blobs = []
        for _ in range(32):
            buffer = io.BytesIO()
            pixels = np.random.randint(0, 255, (256, 256, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(buffer, "JPEG")
            self.blobs.append(buffer.getvalue())
        self.cache = [decode(blob) for blob in self.blobs] if cached else None

    def __len__(self):
        return 16 * 130

    def __getitem__(self, index):
        image = self.cache[index % 32] if self.cache else decode(self.blobs[index % 32])
        return image, index % 10


net = nn.Sequential(
    nn.Conv2d(3, 16, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(16, 32, 3, 2),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(32 * 15 * 15, 10),
)
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
for images, labels in DataLoader(Photos("--fixed" in sys.argv), batch_size=16, shuffle=True):
    optimizer.zero_grad()
    F.cross_entropy(net(images), labels).backward()
    optimizer.step()
