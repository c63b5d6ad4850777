"""A callback waits for a tracking server after every step. Fixed: the callback is left out."""

import json
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class RunningLoss:
    value = 0.0

    def on_step_end(self, loss):
        self.value = 0.9 * self.value + 0.1 * loss


class Tracker:
    def post(self, payload):
        time.sleep(0.002)
        return len(payload)

    def on_step_end(self, loss):
        self.post(json.dumps({"loss": loss}))


def fit(model, loader, callbacks):
    optimizer = torch.optim.AdamW(model.parameters())
    for sequence in loader:
        loss = F.mse_loss(model(sequence), sequence.flip(1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        for callback in callbacks:
            callback.on_step_end(loss.item())


if __name__ == "__main__":
    torch.set_num_threads(1)
    callbacks = [RunningLoss()] if "--fixed" in sys.argv else [RunningLoss(), Tracker()]
    encoder = nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True)
    fit(encoder, DataLoader(torch.randn(32 * 300, 32, 64), batch_size=32), callbacks)
