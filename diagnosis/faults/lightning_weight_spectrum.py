"""A callback takes the weights' singular values after every batch. Fixed: it is left out."""

import sys
import tempfile

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 10)
        )

    def training_step(self, batch, batch_idx):
        rows, labels = batch
        loss = F.cross_entropy(self.net(rows), labels)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class SpectrumMonitor(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        values = torch.linalg.svdvals(module.net[0].weight.detach().double())
        module.log("condition_number", values[0] / values[-1])


if __name__ == "__main__":
    torch.set_num_threads(1)
    data = TensorDataset(torch.randn(256 * 200, 256), torch.randint(10, (256 * 200,)))
    callbacks = [] if "--fixed" in sys.argv else [SpectrumMonitor()]
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            accelerator="cpu", max_epochs=1, callbacks=callbacks, default_root_dir=folder
        )
        trainer.fit(Classifier(), DataLoader(data, batch_size=256))
