"""Deletes the run folder between two epochs of a loader with two workers."""

# group: known
# warnings: 1

import shutil
import time

import torch

model = torch.nn.Linear(8, 1)
loader = torch.utils.data.DataLoader(
    torch.randn(64, 8), batch_size=8, num_workers=2, multiprocessing_context="fork"
)
for _ in range(2):
    for batch in loader:
        model(batch).sum().backward()
        time.sleep(0.15)
    shutil.rmtree("stepwatch-runs", ignore_errors=True)
print("done")
