"""Nothing is wrong: a GAN whose fakes for the critic need no gradients; --fixed does nothing."""

import math

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(13)


def stack(*sizes):
    layers = []
    for i in range(len(sizes) - 1):
        layers += [nn.Linear(sizes[i], sizes[i + 1]), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers[:-1])


def real_points(n):
    angle = torch.randint(8, (n,)) * math.pi / 4
    return torch.stack([angle.cos(), angle.sin()], 1) + 0.05 * torch.randn(n, 2)


G, D = stack(16, 256, 256, 2), stack(2, 256, 256, 256, 1)
opt_g = torch.optim.Adam(G.parameters(), 2e-4, betas=(0.5, 0.999))
opt_d = torch.optim.Adam(D.parameters(), 2e-4, betas=(0.5, 0.999))

for i in range(250):
    with torch.no_grad():
        fake = G(torch.randn(256, 16))
    d_loss = F.softplus(-D(real_points(256))).mean() + F.softplus(D(fake)).mean()
    opt_d.zero_grad()
    d_loss.backward()
    opt_d.step()

    g_loss = F.softplus(-D(G(torch.randn(256, 16)))).mean()
    opt_g.zero_grad()
    g_loss.backward()
    opt_g.step()
    if i % 100 == 0:
        print(f"{i}: D {d_loss.item():.3f} G {g_loss.item():.3f}")
