"""A convolutional classifier under Lightning, validated and saved after each epoch."""

import tempfile

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class ImageClassifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 32, 3, padding=1),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, padding=1),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(64, 10),
        )

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = F.cross_entropy(self.net(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.log("val_loss", F.cross_entropy(self.net(images), labels), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def make_loader(batches, shuffle):
    data = TensorDataset(torch.randn(32 * batches, 3, 24, 24), torch.randint(10, (32 * batches,)))
    return DataLoader(data, batch_size=32, shuffle=shuffle)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            accelerator="cpu",
            max_epochs=2,
            callbacks=[ModelCheckpoint(monitor="val_loss")],
            default_root_dir=folder,
        )
        trainer.fit(ImageClassifier(), make_loader(50, True), make_loader(5, False))
