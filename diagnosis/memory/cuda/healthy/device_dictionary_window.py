"""Trains a sparse autoencoder on the GPU. Its inputs are gathered for 250 steps at a time, used to
re-centre the model, and dropped; the run ends with the window nearly full."""

import torch
from torch import nn

WIDTH, WINDOW, STEPS = 1024, 250, 980


class SparseAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(WIDTH, 4 * WIDTH)
        self.decoder = nn.Linear(4 * WIDTH, WIDTH)
        self.register_buffer("centre", torch.zeros(WIDTH))

    def forward(self, x):
        codes = self.encoder(x - self.centre).relu()
        error = nn.functional.mse_loss(self.decoder(codes) + self.centre, x)
        return error + 1e-3 * codes.mean()


def main():
    torch.set_num_threads(1)
    model = SparseAutoencoder().cuda()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    window = []
    for step in range(STEPS):
        inputs = torch.randn(3072, WIDTH, device="cuda")
        loss = model(inputs)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        window.append(inputs)
        if len(window) == WINDOW:
            model.centre.copy_(torch.stack([batch.mean(0) for batch in window]).mean(0))
            window.clear()
            print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
