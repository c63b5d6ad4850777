"""Nothing is wrong: a grid search whose data is prepared once; --fixed changes nothing."""

import itertools

import torch
from sklearn.datasets import make_classification
from sklearn.preprocessing import StandardScaler
from torch import nn


def prepare():
    x, y = make_classification(2560, 60, n_informative=20, n_classes=4, random_state=15)
    x, y = torch.tensor(StandardScaler().fit_transform(x)).float(), torch.tensor(y)
    return (x[:2048], y[:2048]), (x[2048:], y[2048:])


def try_setting(train, dev, lr, dropout):
    net = nn.Sequential(
        nn.Linear(60, 384),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(384, 384),
        nn.ReLU(),
        nn.Linear(384, 4),
    )
    opt = torch.optim.AdamW(net.parameters(), lr)
    for _ in range(8):
        for idx in torch.randperm(2048).split(128):
            opt.zero_grad()
            nn.functional.cross_entropy(net(train[0][idx]), train[1][idx]).backward()
            opt.step()
    net.eval()
    with torch.no_grad():
        return (net(dev[0]).argmax(1) == dev[1]).float().mean().item()


torch.set_num_threads(1)
torch.manual_seed(15)
splits = prepare()
grid = itertools.product([3e-4, 1e-3, 3e-3], [0.0, 0.2])
results = {setting: try_setting(*splits, *setting) for setting in grid}
print("best (lr, dropout):", max(results, key=results.get))
