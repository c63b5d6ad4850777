"""Trains a variational autoencoder on the GPU.

A running total adds a reconstruction error that is never backpropagated, and keeps its graph with
the tensors it saved. On a 4 GB card the run ends out of memory.
"""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
torch.set_num_threads(1)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(3072, 512), nn.ReLU(), nn.Linear(512, 128))
        self.decoder = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 3072))

    def forward(self, images):
        mean, log_variance = self.encoder(images).chunk(2, dim=1)
        latent = mean + torch.randn_like(mean) * (0.5 * log_variance).exp()
        divergence = 0.5 * (mean**2 + log_variance.exp() - 1 - log_variance).mean()
        return self.decoder(latent), divergence


model = Autoencoder().cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
total_error = 0.0
for step in range(1, 3601):
    images = torch.rand(48, 3072, device="cuda")
    logits, divergence = model(images)
    loss = nn.functional.binary_cross_entropy_with_logits(logits, images) + divergence
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    error = nn.functional.mse_loss(logits.sigmoid(), images)
    total_error += error.detach() if FIXED else error  # leaks
    if step % 200 == 0:
        print(f"step {step}: mean squared error {total_error.item() / step:.4f}")
