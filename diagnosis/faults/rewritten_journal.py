"""Each step compresses the whole journal again. Fixed: only the new entry."""

import json
import sys
import zlib

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
APPEND_ONLY = "--fixed" in sys.argv
journal = []


def pack_journal():
    return zlib.compress(b"".join(journal[-1:] if APPEND_ONLY else journal))


series = torch.randn(8, 32, 32, 64)
forecaster = nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True)
optimizer = torch.optim.Adam(forecaster.parameters())
for step in range(260):
    window = series[step % 8]
    forecast = forecaster(window)
    F.l1_loss(forecast, window.roll(1, 1)).backward()
    optimizer.step()
    optimizer.zero_grad()
    journal.append(json.dumps(forecast[0, 0, :40].tolist()).encode())
    packed = pack_journal()
