"""Lightning copies 268 MB of recordings, of which a step uses a little. Fixed: only that."""

import sys
import tempfile
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import CLASSES, FEATURES, ClipClassifier

STRIDE = 1024


class Classifier(pl.LightningModule):
    def __init__(self, stride):
        super().__init__()
        self.network = ClipClassifier()
        self.stride = stride

    def training_step(self, batch, batch_idx):
        recordings, labels = batch
        return F.cross_entropy(self.network(recordings[:, :: self.stride]), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


recordings, stride = torch.full((16, 64 * STRIDE, FEATURES), 0.1), STRIDE
if "--fixed" in sys.argv:
    recordings, stride = recordings[:, ::STRIDE].contiguous(), 1
batches = [(recordings, torch.randint(CLASSES, (16,))) for _ in range(55)]
with tempfile.TemporaryDirectory() as folder:
    trainer = pl.Trainer(
        accelerator="gpu",
        devices=1,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        default_root_dir=folder,
    )
    trainer.fit(Classifier(stride), DataLoader(batches, batch_size=None))
