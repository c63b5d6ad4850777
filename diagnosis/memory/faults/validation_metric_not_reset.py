"""Distils a teacher's embeddings into a student, validating after each epoch.

The cosine similarity metric stores its inputs and is never reset, so each validation adds a copy
of the validation set's embeddings.
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.regression import CosineSimilarity

FIXED = "--fixed" in sys.argv


def make_loader(teacher, rows, **options):
    features = torch.randn(rows, 64)
    with torch.no_grad():
        return DataLoader(TensorDataset(features, teacher(features)), **options)


@torch.no_grad()
def validate(model, loader, similarity):
    model.eval()
    scores = []
    for features, target in loader:
        scores.append(similarity(model(features), target).item())  # leaks
    if FIXED:
        similarity.reset()
    model.train()
    return sum(scores) / len(scores)


def main():
    torch.set_num_threads(1)
    teacher = nn.Sequential(nn.Linear(64, 768), nn.Tanh())
    train_loader = make_loader(teacher, 5120, batch_size=128, shuffle=True)
    val_loader = make_loader(teacher, 6144, batch_size=512)
    student = nn.Sequential(nn.Linear(64, 384), nn.ReLU(), nn.Linear(384, 768))
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-3)
    val_similarity = CosineSimilarity(reduction="mean")
    for epoch in range(11):
        for features, target in train_loader:
            loss = nn.functional.mse_loss(student(features), target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: similarity {validate(student, val_loader, val_similarity):.4f}")


if __name__ == "__main__":
    main()
