"""Under Lightning's DDP, a callback on rank 0 waits for a server. Fixed: it stays offline."""

import sys
import tempfile
import time

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class ProgressReporter(pl.Callback):
    def __init__(self, online):
        self.online = online

    def send_progress(self, step):
        time.sleep(0.022)
        return step

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if self.online and trainer.is_global_zero:
            self.send_progress(trainer.global_step)


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 24, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(24, 24, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(24, 24, 3, padding=1),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(24, 10),
        )

    def training_step(self, batch, batch_idx):
        pictures, labels = batch
        return F.cross_entropy(self.net(pictures), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


if __name__ == "__main__":
    torch.set_num_threads(1)
    dataset = TensorDataset(torch.randn(32 * 52, 3, 32, 32), torch.randint(10, (32 * 52,)))
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            callbacks=[ProgressReporter(online="--fixed" not in sys.argv)],
            default_root_dir=folder,
        )
        trainer.fit(Classifier(), DataLoader(dataset, batch_size=16))
