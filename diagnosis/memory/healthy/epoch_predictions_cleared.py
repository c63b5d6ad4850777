"""Trains a many-class model under Lightning. Predictions are gathered over each epoch for a
calibration figure and cleared at its end; the step limit stops the run late in the third epoch."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CLASSES = 3000


class ProductClassifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, CLASSES))
        self.predictions = []

    def training_step(self, batch, batch_idx):
        features, labels = batch
        logits = self.net(features)
        self.predictions.append((logits.detach(), labels))
        return nn.functional.cross_entropy(logits, labels)

    def on_train_epoch_end(self):
        gaps = []
        for logits, labels in self.predictions:
            confidence, guess = logits.softmax(1).max(1)
            gaps.append(confidence.mean() - (guess == labels).float().mean())
        self.log("overconfidence", torch.stack(gaps).mean())
        self.predictions.clear()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


if __name__ == "__main__":
    torch.set_num_threads(1)
    data = TensorDataset(torch.randn(23_040, 32), torch.randint(CLASSES, (23_040,)))
    trainer = L.Trainer(
        max_steps=520,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(ProductClassifier(), DataLoader(data, batch_size=128, shuffle=True))
