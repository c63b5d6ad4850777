"""A sequence model under pytorch_lightning, with accumulation, clipping and a scheduler."""

import tempfile

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import LearningRateMonitor
from torch import nn
from torch.utils.data import DataLoader


class Sequences(pl.LightningDataModule):
    def setup(self, stage):
        self.tokens = torch.randint(200, (16 * 66, 64))

    def train_dataloader(self):
        return DataLoader(self.tokens[: 16 * 60], batch_size=16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.tokens[16 * 60 :], batch_size=16)


class Reverser(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Embedding(200, 128),
            nn.TransformerEncoderLayer(128, 4, 512, batch_first=True),
            nn.Linear(128, 200),
        )

    def loss(self, tokens):
        return F.cross_entropy(self.net(tokens).flatten(0, 1), tokens.flip(1).flatten())

    def training_step(self, tokens, batch_idx):
        loss = self.loss(tokens)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, tokens, batch_idx):
        self.log("val_loss", self.loss(tokens))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            accelerator="cpu",
            max_epochs=2,
            accumulate_grad_batches=2,
            gradient_clip_val=1.0,
            callbacks=[LearningRateMonitor()],
            default_root_dir=folder,
        )
        trainer.fit(Reverser(), datamodule=Sequences())
