"""scikit-learn metrics are computed after every step. Fixed: not computed."""

import sys

import torch
import torch.nn.functional as F
from sklearn.metrics import classification_report, confusion_matrix
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def compute_metrics(logits, labels):
    truth, guess = labels.numpy(), logits.argmax(1).numpy()
    report = classification_report(truth, guess, output_dict=True, zero_division=0)
    return report["macro avg"]["f1-score"], confusion_matrix(truth, guess).trace()


def main(with_metrics):
    torch.set_num_threads(1)
    data = TensorDataset(torch.randn(1200, 3, 32, 32), torch.randint(4, (1200,)))
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, 2),
        nn.Flatten(),
        nn.Linear(32 * 225, 4),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    scores = []
    for _epoch in range(3):
        for images, labels in DataLoader(data, batch_size=20, shuffle=True):
            logits = model(images)
            optimizer.zero_grad()
            F.cross_entropy(logits, labels).backward()
            optimizer.step()
            if with_metrics:
                scores.append(compute_metrics(logits, labels))


if __name__ == "__main__":
    main("--fixed" not in sys.argv)
