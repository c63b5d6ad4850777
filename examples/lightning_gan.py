"""Trains a GAN on scikit-learn's digits, with Lightning's manual optimization.

Run it with: stepwatch run examples/lightning_gan.py
"""

import argparse
import tempfile

import lightning.pytorch as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

NOISE_SIZE = 16
PIXELS = 64


def build_mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 256),
        nn.LeakyReLU(0.2),
        nn.Linear(256, 256),
        nn.LeakyReLU(0.2),
        nn.Linear(256, outputs),
    )


class GAN(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(build_mlp(NOISE_SIZE, PIXELS), nn.Sigmoid())
        self.critic = build_mlp(PIXELS, 1)

    def training_step(self, real: torch.Tensor, batch_idx: int) -> None:
        generator_optimizer, critic_optimizer = self.optimizers()
        fake = self.generator(torch.randn(len(real), NOISE_SIZE, device=self.device))

        critic_loss = (softplus(-self.critic(real)) + softplus(self.critic(fake.detach()))).mean()
        critic_optimizer.zero_grad()
        self.manual_backward(critic_loss)
        critic_optimizer.step()

        generator_loss = softplus(-self.critic(fake)).mean()
        generator_optimizer.zero_grad()
        self.manual_backward(generator_loss)
        generator_optimizer.step()

        self.log_dict({"critic": critic_loss, "generator": generator_loss}, prog_bar=True)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [
            torch.optim.Adam(net.parameters(), lr=5e-4, betas=(0.5, 0.999))
            for net in (self.generator, self.critic)
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    options = parser.parse_args()
    pl.seed_everything(0)
    images = torch.tensor(load_digits().data, dtype=torch.float32) / 16
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            devices=1, max_epochs=options.epochs, log_every_n_steps=20, default_root_dir=folder
        )
        trainer.fit(GAN(), DataLoader(images, batch_size=64, shuffle=True))


if __name__ == "__main__":
    main()
