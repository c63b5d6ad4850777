"""Band powers of all recordings are extracted anew in every fold; --fixed extracts them once."""

import sys

import numpy as np
import torch
from scipy import signal
from sklearn.model_selection import StratifiedKFold
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(8)
rng = np.random.default_rng(8)
recordings = rng.standard_normal((400, 4, 1024), dtype=np.float32)
labels = rng.integers(0, 3, 400)


def band_powers():
    rows = []
    for recording in recordings:
        sos = signal.butter(4, (1, 40), "bandpass", fs=128, output="sos")
        _, power = signal.welch(signal.sosfilt(sos, recording), fs=128, nperseg=128)
        rows.append(np.log(power[:, 1:33]).ravel())
    return torch.tensor(np.array(rows), dtype=torch.float32)


y = torch.from_numpy(labels)
features, accuracies = None, []
for train, test in StratifiedKFold(5, shuffle=True, random_state=8).split(labels, labels):
    if features is None or "--fixed" not in sys.argv:
        features = band_powers()
    clf = nn.Sequential(nn.BatchNorm1d(128), nn.Linear(128, 192), nn.GELU(), nn.Linear(192, 3))
    sgd = torch.optim.SGD(clf.parameters(), 0.02, momentum=0.9)
    for _ in range(50):
        for rows in rng.permutation(train).reshape(-1, 64):
            loss = nn.functional.cross_entropy(clf(features[rows]), y[rows])
            sgd.zero_grad()
            loss.backward()
            sgd.step()
    clf.eval()
    with torch.no_grad():
        accuracies.append((clf(features[test]).argmax(1) == y[test]).float().mean().item())
print("cross-validated accuracy", np.mean(accuracies))
