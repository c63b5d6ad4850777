"""Each window is cut by filtering the whole table; --fixed groups the table by meter first."""

import sys

import numpy as np
import pandas as pd
import torch

torch.set_num_threads(1)
torch.manual_seed(24)
random = np.random.default_rng(24)

METERS, HOURS, LOOKBACK = 100, 600, 24
readings = pd.DataFrame(
    {
        "meter": np.repeat(np.arange(METERS), HOURS),
        "kwh": random.random(METERS * HOURS, dtype=np.float32),
    }
)
by_meter = None
if "--fixed" in sys.argv:
    by_meter = {meter: rows["kwh"].to_numpy() for meter, rows in readings.groupby("meter")}


def cut_windows(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    windows = []
    for meter in random.integers(METERS, size=count):
        if by_meter is None:
            series = readings[readings["meter"] == meter]["kwh"].to_numpy()
        else:
            series = by_meter[meter]
        start = random.integers(HOURS - LOOKBACK)
        windows.append(series[start : start + LOOKBACK + 1])
    block = torch.from_numpy(np.stack(windows))
    return block[:, :-1], block[:, -1:]


forecaster = torch.nn.Sequential(
    torch.nn.Unflatten(1, (1, LOOKBACK)),
    torch.nn.Conv1d(1, 64, 5),
    torch.nn.SiLU(),
    torch.nn.Conv1d(64, 64, 5),
    torch.nn.SiLU(),
    torch.nn.Flatten(),
    torch.nn.Linear(64 * 16, 1),
)

for n in range(380):
    past, future = cut_windows(32)
    error = (forecaster(past) - future).abs().mean()
    forecaster.zero_grad()
    error.backward()
    with torch.no_grad():
        for weight in forecaster.parameters():
            weight -= 0.005 * weight.grad
    if n % 100 == 0:
        print(n, error.item())
