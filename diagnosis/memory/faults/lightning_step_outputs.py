"""Trains a segmentation network under Lightning.

The module gathers step outputs for its end-of-epoch summary and never clears them.
"""

import sys

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv


class Segmenter(L.LightningModule):
    def __init__(self, classes=21):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, classes, 3, padding=1)
        )
        self.training_step_outputs = []

    def training_step(self, batch, batch_idx):
        images, masks = batch
        logits = self.net(images)
        loss = nn.functional.cross_entropy(logits, masks)
        self.training_step_outputs.append({"logits": logits.detach(), "masks": masks})  # leaks
        self.log("train_loss", loss)
        return loss

    def on_train_epoch_end(self):
        latest = self.training_step_outputs[-4:]
        hits = [(out["logits"].argmax(1) == out["masks"]).float().mean() for out in latest]
        self.log("pixel_accuracy", torch.stack(hits).mean())
        if FIXED:
            self.training_step_outputs.clear()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=2e-3)


if __name__ == "__main__":
    torch.set_num_threads(1)
    images = torch.rand(320, 3, 32, 32)
    loader = DataLoader(TensorDataset(images, (images[:, 0] * 20).long()), 16, shuffle=True)
    trainer = L.Trainer(
        max_epochs=20,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Segmenter(), loader)
