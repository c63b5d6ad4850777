"""Small Lightning modules. With a clock, each part of them takes a known time."""

import re

import lightning.pytorch
import pytest
import torch
from harness import AFTER_IMPORTS, BEFORE_IMPORTS
from torch.utils.data import DataLoader

from stepwatch.instrument.versions import version_of

# Lightning 2.6 changed the clock of its table, and which characters its file names keep.
like_lightning_2_6 = pytest.mark.skipif(
    version_of("lightning") < (2, 6), reason="ours follow Lightning 2.6"
)

MS = {"data": 3, "forward": 5, "backward": 7, "optimizer": 2, "evaluation": 4}

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


def nothing(part):
    pass


def ticking(clock):
    return lambda part: clock.tick(MS[part])


class Batches(torch.utils.data.Dataset):
    def __init__(self, count, spend):
        self.count, self.spend = count, spend

    def __len__(self):
        return 2 * self.count

    def __getitem__(self, index):
        if index % 2:
            self.spend("data")
        return torch.full((4,), index / 10)


def loader(count, spend=nothing, **options):
    return DataLoader(Batches(count, spend), batch_size=2, **options)


class Optimizer(torch.optim.Optimizer):
    def __init__(self, parameters, spend):
        super().__init__(parameters, {})
        self.spend = spend

    def step(self, closure=None):
        loss = closure() if closure else None
        self.spend("optimizer")
        return loss


class Parts:
    """To be mixed with either package's LightningModule."""

    def __init__(self, spend=nothing, manual=False):
        super().__init__()
        self.layer = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
        self.spend, self.automatic_optimization = spend, not manual
        self.optimizer_count = int(manual) or 1

    def forward(self, x):
        return self.layer(x)

    def loss(self, x):
        self.spend("forward")
        loss = self(x).square().mean()
        loss.register_hook(lambda _: self.spend("backward"))
        return loss

    def training_step(self, x, batch_idx):
        if self.automatic_optimization:
            return self.loss(x)
        for optimizer in self.optimizers() if self.optimizer_count > 1 else [self.optimizers()]:
            optimizer.zero_grad()
            self.manual_backward(self.loss(x))
            optimizer.step()
        return None

    def validation_step(self, x):
        self.spend("evaluation")
        self.log("val_loss", self(x).square().mean())

    def test_step(self, x):
        self.spend("evaluation")
        self(x)

    def predict_step(self, x):
        self.spend("evaluation")
        return self(x)

    def configure_optimizers(self):
        return [Optimizer(self.parameters(), self.spend) for _ in range(self.optimizer_count)]


class Net(Parts, lightning.pytorch.LightningModule):
    pass


def trainer_with(profiler=None, package=lightning.pytorch, **options):
    return package.Trainer(profiler=profiler, **QUIET | {"max_epochs": 1} | options)


def run_stage(trainer, stage, model, batches=6):
    loaders = [loader(batches)] * (2 if stage == "fit" else 1)
    options = {"verbose": False} if stage in ("validate", "test") else {}
    getattr(trainer, stage)(model, *loaders, **options)


def files_in(folder):
    """With no timestamps."""
    return sorted(re.sub(r"\.\d{15,}\.", ".T.", path.name) for path in folder.iterdir())


SCRIPT = f"""{BEFORE_IMPORTS}
import os, signal, sys, time
sys.path.insert(0, {__file__.removesuffix("lightning_parts.py")!r})
import lightning, torch
from lightning_parts import *
from stepwatch.lightning import *
torch.set_num_threads(1); {AFTER_IMPORTS}
"""
