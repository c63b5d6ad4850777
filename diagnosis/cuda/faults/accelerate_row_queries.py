"""Under accelerate, the GPU starves on a database query for each row. Fixed: one for a batch."""

import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch.utils.data import DataLoader, Dataset

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips


class Table(Dataset):
    def __init__(self, count, rows_per_query):
        self.clips = clips(count)
        self.rows_per_query = rows_per_query

    def __len__(self):
        return len(self.clips)

    def query(self, indices):
        time.sleep(0.004)
        return [self.clips[index] for index in indices]

    def __getitems__(self, indices):
        rows = []
        for start in range(0, len(indices), self.rows_per_query):
            rows += self.query(indices[start : start + self.rows_per_query])
        return rows


accelerator = Accelerator()
model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
loader = DataLoader(Table(50 * 16, 16 if "--fixed" in sys.argv else 1), batch_size=16)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for frames, labels in loader:
    loss = F.cross_entropy(model(frames), labels)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
accelerator.print(f"final loss {loss.item():.3f}")
