"""training_step compares every pair of scores in Python for an AUC. Fixed: not computed."""

import sys
import tempfile

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def area_under_curve(positives, negatives):
    wins = 0.0
    for positive in positives:
        for negative in negatives:
            wins += (positive > negative) + 0.5 * (positive == negative)
    return wins / max(1, len(positives) * len(negatives))


class ClickModel(pl.LightningModule):
    def __init__(self, scoring):
        super().__init__()
        self.scoring = scoring
        self.net = nn.Sequential(
            nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1)
        )

    def training_step(self, batch, batch_idx):
        features, clicked = batch
        scores = self.net(features).squeeze(1)
        if self.scoring:
            self.log("auc", area_under_curve(scores[clicked].tolist(), scores[~clicked].tolist()))
        return F.binary_cross_entropy_with_logits(scores, clicked.float())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    torch.set_num_threads(1)
    batches = TensorDataset(torch.randn(240, 512, 64), torch.rand(240, 512) < 0.5)
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=folder)
        trainer.fit(ClickModel("--fixed" not in sys.argv), DataLoader(batches, batch_size=None))
