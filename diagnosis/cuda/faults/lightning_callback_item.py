"""A callback's `.item()` empties the queue, so the GPU idles through a request that it would have
hidden. Fixed: the callback keeps tensors."""

import sys
import tempfile
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips


class LossHistory(pl.Callback):
    def __init__(self, as_numbers):
        self.as_numbers = as_numbers
        self.losses = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        loss = outputs["loss"]
        self.losses.append(loss.item() if self.as_numbers else loss)

    def on_train_epoch_end(self, trainer, module):
        print(f"mean loss {sum(self.losses) / len(self.losses):.3f}")


class Heartbeat(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        time.sleep(0.017)


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = ClipClassifier()

    def training_step(self, batch, batch_idx):
        frames, labels = batch
        return F.cross_entropy(self.network(frames), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


with tempfile.TemporaryDirectory() as folder:
    trainer = pl.Trainer(
        accelerator="gpu",
        devices=1,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        default_root_dir=folder,
        enable_progress_bar=False,
        callbacks=[LossHistory("--fixed" not in sys.argv), Heartbeat()],
    )
    trainer.fit(Classifier(), DataLoader(clips(50 * 8, frames=256), batch_size=8, pin_memory=True))
