"""Each Optuna trial parses the orders file again; --fixed parses it once before the study."""

import csv
import random
import sys
import tempfile
from datetime import datetime
from pathlib import Path

import optuna
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def write_orders(path):
    rng = random.Random(7)
    with path.open("w") as f:
        for i in range(70000):
            when = f"2023-{i % 12 + 1:02}-{i % 28 + 1:02} {i % 23:02}:15"
            f.write(f"{i % 1499},{when},{rng.random():.3f}\n")


def load_customers(path):
    spend = [[0.0] * 24 for _ in range(1499)]
    with path.open() as f:
        for customer, when, amount in csv.reader(f):
            hour = datetime.strptime(when + " +0000", "%Y-%m-%d %H:%M %z").hour
            spend[int(customer)][hour] += float(amount)
    x = torch.tensor(spend)
    return x, (x[:, :12].sum(1) > x[:, 11:].sum(1)).long()


def objective(trial):
    x, y = shared or load_customers(orders)
    width = trial.suggest_categorical("width", [64, 128])
    net = nn.Sequential(nn.Linear(24, width), nn.ReLU(), nn.Linear(width, 2))
    opt = torch.optim.Adam(net.parameters(), trial.suggest_float("lr", 1e-4, 1e-2, log=True))
    loader = DataLoader(TensorDataset(x[:1200], y[:1200]), batch_size=16, shuffle=True)
    for _ in range(3):
        for xb, yb in loader:
            opt.zero_grad()
            nn.functional.cross_entropy(net(xb), yb).backward()
            opt.step()
    net.eval()
    with torch.no_grad():
        return (net(x[1200:]).argmax(1) == y[1200:]).float().mean().item()


torch.set_num_threads(1)
torch.manual_seed(7)
optuna.logging.set_verbosity(optuna.logging.WARNING)
with tempfile.TemporaryDirectory() as folder:
    orders = Path(folder) / "orders.csv"
    write_orders(orders)
    shared = load_customers(orders) if "--fixed" in sys.argv else None
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=7))
    study.optimize(objective, n_trials=5)
print(study.best_params)
