"""A manually optimized GAN collects garbage every few batches. Fixed: it does not."""

import gc
import sys
import tempfile

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def release_memory():
    gc.collect()


def make_mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 384), nn.ReLU(), nn.Linear(384, 384), nn.ReLU(), nn.Linear(384, outputs)
    )


class GAN(pl.LightningModule):
    def __init__(self, collecting):
        super().__init__()
        self.automatic_optimization = False
        self.collecting = collecting
        self.generator = make_mlp(32, 128)
        self.critic = make_mlp(128, 1)

    def training_step(self, real, batch_idx):
        generator_optimizer, critic_optimizer = self.optimizers()
        fake = self.generator(torch.randn(len(real), 32))

        critic_optimizer.zero_grad()
        loss = F.softplus(-self.critic(real)) + F.softplus(self.critic(fake.detach()))
        self.manual_backward(loss.mean())
        critic_optimizer.step()

        generator_optimizer.zero_grad()
        self.manual_backward(F.softplus(-self.critic(fake)).mean())
        generator_optimizer.step()

        if self.collecting and batch_idx % 10 == 9:
            release_memory()

    def configure_optimizers(self):
        return [torch.optim.SGD(net.parameters(), 1e-3) for net in (self.generator, self.critic)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    samples = DataLoader(torch.randn(256 * 160, 128), batch_size=256)
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=folder)
        trainer.fit(GAN("--fixed" not in sys.argv), samples)
