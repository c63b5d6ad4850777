"""Under Lightning, the GPU starves while clips come from an object store. Fixed: a local copy."""

import sys
import tempfile
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips


class StoredClips(Dataset):
    def __init__(self, count, remote):
        self.clips = clips(count)
        self.remote = remote

    def __len__(self):
        return len(self.clips)

    def get_object(self, index):
        time.sleep(0.004)
        return self.clips[index]

    def __getitem__(self, index):
        return self.get_object(index) if self.remote else self.clips[index]


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = ClipClassifier()

    def training_step(self, batch, batch_idx):
        frames, labels = batch
        loss = F.cross_entropy(self.network(frames), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


dataset = StoredClips(50 * 16, remote="--fixed" not in sys.argv)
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
    trainer.fit(Classifier(), DataLoader(dataset, batch_size=16))
