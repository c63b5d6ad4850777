"""A trainer exports a large frozen table with safetensors every few steps. Fixed: never."""

import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader


class Trainer:
    def __init__(self, folder, export_every):
        self.path = Path(folder) / "model.safetensors"
        self.export_every = export_every
        self.model = nn.Sequential(
            nn.Embedding(200_000, 64).requires_grad_(False),
            nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True),
        )
        self.optimizer = torch.optim.Adam(self.model[1].parameters())

    def export(self):
        save_file(self.model.state_dict(), self.path)

    def fit(self, loader):
        for step, tokens in enumerate(loader, 1):
            self.model(tokens)[..., 0].square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            if self.export_every and step % self.export_every == 0:
                self.export()


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(folder, 0 if "--fixed" in sys.argv else 15)
        trainer.fit(DataLoader(torch.randint(200_000, (32 * 330, 32)), batch_size=32))
