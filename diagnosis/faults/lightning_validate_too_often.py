"""The whole validation set is run every ten batches. Fixed: once, at the end of the epoch."""

import sys
import tempfile

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class ImageClassifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, 2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(64 * 121, 10),
        )

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return F.cross_entropy(self.net(images), labels)

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.log("accuracy", (self.net(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def make_loader(batches):
    data = TensorDataset(torch.randn(32 * batches, 3, 24, 24), torch.randint(10, (32 * batches,)))
    return DataLoader(data, batch_size=32)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            accelerator="cpu",
            max_epochs=1,
            val_check_interval=1.0 if "--fixed" in sys.argv else 10,
            enable_checkpointing=False,
            default_root_dir=folder,
        )
        trainer.fit(ImageClassifier(), make_loader(180), make_loader(18))
