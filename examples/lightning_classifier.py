"""Trains and tests a Lightning classifier on scikit-learn's digits, with stepwatch as profiler.

Run it with: python examples/lightning_classifier.py
"""

import argparse
import tempfile

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from stepwatch.lightning import StepwatchProfiler

Batch = tuple[torch.Tensor, torch.Tensor]


class Digits(pl.LightningDataModule):
    def setup(self, stage: str) -> None:
        digits = load_digits()
        images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
        data = TensorDataset(images, torch.tensor(digits.target))
        # setup runs for fit and again for test, and both must get the same split.
        generator = torch.Generator().manual_seed(0)
        self.train_set, self.val_set, self.test_set = random_split(
            data, [0.7, 0.15, 0.15], generator
        )

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train_set, batch_size=32, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val_set, batch_size=64)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.test_set, batch_size=64)


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 32, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(64 * 4 * 4, 10),
        )

    def score(self, batch: Batch, stage: str) -> torch.Tensor:
        images, labels = batch
        logits = self.net(images)
        loss = nn.functional.cross_entropy(logits, labels)
        accuracy = (logits.argmax(1) == labels).float().mean()
        self.log_dict({f"{stage}_loss": loss, f"{stage}_accuracy": accuracy})
        return loss

    def training_step(self, batch: Batch, batch_idx: int) -> torch.Tensor:
        return self.score(batch, "train")

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.score(batch, "val")

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.score(batch, "test")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20, help="the most epochs to train for")
    options = parser.parse_args()
    pl.seed_everything(0)
    digits = Digits()
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            profiler=StepwatchProfiler(),
            devices=1,
            max_epochs=options.epochs,
            callbacks=[EarlyStopping("val_loss", patience=2), ModelCheckpoint(monitor="val_loss")],
            log_every_n_steps=20,
            default_root_dir=folder,
        )
        trainer.fit(Classifier(), datamodule=digits)
        trainer.test(datamodule=digits, ckpt_path="best")


if __name__ == "__main__":
    main()
