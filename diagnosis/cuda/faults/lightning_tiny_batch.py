"""Batches of four leave the GPU waiting for Lightning's next launch. Fixed: batches of 64."""

import sys
import tempfile
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = ClipClassifier(width=1024, depth=12)

    def training_step(self, batch, batch_idx):
        frames, labels = batch
        loss = F.cross_entropy(self.network(frames), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


batch_size = 64 if "--fixed" in sys.argv else 4
with tempfile.TemporaryDirectory() as folder:
    trainer = pl.Trainer(
        accelerator="gpu",
        devices=1,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        default_root_dir=folder,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(), DataLoader(clips(1600, 64, "cuda"), batch_size=batch_size))
