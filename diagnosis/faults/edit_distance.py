"""An error rate is computed in Python between forward and backward. Fixed: not computed."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def levenshtein(a, b):
    previous = list(range(len(b) + 1))
    for i, left in enumerate(a, 1):
        row = [i]
        for j, right in enumerate(b, 1):
            row.append(min(previous[j] + 1, row[-1] + 1, previous[j - 1] + (left != right)))
        previous = row
    return previous[-1]


def training_step(model, audio, text, score):
    logits = model(audio)
    loss = F.cross_entropy(logits.flatten(0, 1), text.flatten())
    errors = 0
    if score:
        for guess, truth in zip(logits.argmax(2).tolist(), text.tolist(), strict=True):
            errors += levenshtein(guess, truth)
    return loss, errors


torch.set_num_threads(1)
speech = TensorDataset(torch.randn(16 * 105, 80, 40), torch.randint(30, (16 * 105, 80)))
recogniser = nn.Sequential(
    nn.Linear(40, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 30)
)
optimizer = torch.optim.Adam(recogniser.parameters())
for audio, text in DataLoader(speech, batch_size=16):
    loss, errors = training_step(recogniser, audio, text, "--fixed" not in sys.argv)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
