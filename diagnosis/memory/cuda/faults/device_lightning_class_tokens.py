"""Trains a small vision transformer on the GPU under Lightning.

A callback collects one class token a step for a later plot. Each is a view that keeps the whole
batch's hidden states on the device.
"""

import sys

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv


class PatchClassifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(12, 512)
        self.encoder = nn.TransformerEncoderLayer(512, 8, 1024, batch_first=True)
        self.head = nn.Linear(512, 10)

    def training_step(self, batch, batch_idx):
        patches, labels = batch
        class_tokens = self.encoder(self.embed(patches))[:, 0]
        loss = nn.functional.cross_entropy(self.head(class_tokens), labels)
        return {"loss": loss, "class_tokens": class_tokens.detach()}

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-4)


class EmbeddingCollector(L.Callback):
    def __init__(self):
        self.points = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        point = outputs["class_tokens"][0]
        self.points.append(point.clone() if FIXED else point)  # leaks

    def on_train_end(self, trainer, module):
        print("points to plot:", tuple(torch.stack(self.points).shape))


if __name__ == "__main__":
    torch.set_num_threads(1)
    data = TensorDataset(torch.randn(2400, 256, 12), torch.randint(10, (2400,)))
    trainer = L.Trainer(
        max_epochs=6,
        accelerator="gpu",
        devices=1,
        callbacks=[EmbeddingCollector()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(PatchClassifier(), DataLoader(data, batch_size=24, shuffle=True))
