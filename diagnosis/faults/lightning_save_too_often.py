"""ModelCheckpoint saves a large frozen table every other step. Fixed: once, at the last step."""

import sys
import tempfile

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

STEPS = 200


class Tagger(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(12_000, 256).requires_grad_(False)
        self.head = nn.Sequential(
            nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
        )

    def training_step(self, batch, batch_idx):
        words = batch.flatten()
        return F.cross_entropy(self.head(self.table(words)), words % 10)

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), lr=0.01, momentum=0.9)


if __name__ == "__main__":
    torch.set_num_threads(1)
    sentences = torch.randint(12_000, (16 * STEPS, 32))
    with tempfile.TemporaryDirectory() as folder:
        saver = ModelCheckpoint(folder, every_n_train_steps=STEPS if "--fixed" in sys.argv else 2)
        trainer = pl.Trainer(
            accelerator="cpu", max_epochs=1, callbacks=[saver], default_root_dir=folder
        )
        trainer.fit(Tagger(), DataLoader(sentences, batch_size=16))
