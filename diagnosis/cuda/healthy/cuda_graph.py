"""The whole step is one CUDA graph: the loop calls neither the model nor the optimizer."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import ClipClassifier, clips


def train_step():
    loss = F.cross_entropy(model(static_frames), static_labels)
    loss.backward()
    optimizer.step()
    return loss


model = ClipClassifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, capturable=True)
static_frames, static_labels = clips(32, device="cuda").tensors

side = torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    for _ in range(3):
        optimizer.zero_grad()
        train_step()
torch.cuda.current_stream().wait_stream(side)

graph = torch.cuda.CUDAGraph()
optimizer.zero_grad()
with torch.cuda.graph(graph):
    static_loss = train_step()

for frames, labels in DataLoader(clips(150 * 32), batch_size=32):
    static_frames.copy_(frames)
    static_labels.copy_(labels)
    graph.replay()
print(f"final loss {static_loss.item():.3f}")
