"""Many small live containers keep setting off full collections. Fixed: the collector is off."""

import gc
import sys
from collections import deque

import torch
from torch import nn

torch.set_num_threads(1)
if "--fixed" in sys.argv:
    gc.disable()

policy = nn.Sequential(
    nn.Linear(128, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 4)
)
optimizer = torch.optim.Adam(policy.parameters(), lr=3e-4)
states = torch.randn(512, 128)
replay = deque(maxlen=20)

for episode in range(220):
    loss = -policy(states).log_softmax(1)[:, episode % 4].mean() * 1e-3
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    replay.append([[episode, t] for t in range(7000)])
