"""A logger waits for a tracking server on every step. Fixed: it keeps its records offline."""

import json
import sys
import tempfile
import time

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader


class TrackerLogger(Logger):
    name = "tracker"
    version = 0

    def __init__(self, online):
        super().__init__()
        self.online = online
        self.records = []

    def upload(self, record):
        time.sleep(0.01)
        return len(record)

    def log_hyperparams(self, params):
        self.records.append(json.dumps(dict(params)))

    def log_metrics(self, metrics, step=None):
        self.records.append(json.dumps({"step": step, **metrics}))
        if self.online:
            self.upload(self.records[-1])


class Reverser(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True)

    def training_step(self, sequence, batch_idx):
        loss = F.mse_loss(self.encoder(sequence), sequence.flip(1))
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            accelerator="cpu",
            max_epochs=1,
            logger=TrackerLogger(online="--fixed" not in sys.argv),
            log_every_n_steps=1,
            default_root_dir=folder,
        )
        trainer.fit(Reverser(), DataLoader(torch.randn(48 * 180, 32, 64), batch_size=48))
