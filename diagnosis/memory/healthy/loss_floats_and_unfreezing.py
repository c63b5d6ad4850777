"""Fine-tunes an MLP, unfreezing one more layer every 15 steps. Each layer brings its gradients and
Adam state, so memory climbs in stairs, while a list of loss floats grows harmlessly beside it."""

import torch
from torch import nn

WIDTH, DEPTH, STAGE = 1536, 10, 15
torch.set_num_threads(1)

blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(DEPTH)]
model = nn.Sequential(*blocks).requires_grad_(False).append(nn.Linear(WIDTH, 10))
optimizer = torch.optim.Adam(model[-1].parameters(), lr=1e-4, fused=True)
history = {"loss": [], "accuracy": []}

for step in range(STAGE * (DEPTH + 1)):
    if step and step % STAGE == 0:
        block = blocks[-(step // STAGE)].requires_grad_(True)
        optimizer.add_param_group({"params": block.parameters(), "lr": 1e-5})
    features = torch.randn(8, WIDTH)
    labels = features[:, :10].argmax(1)
    logits = model(features)
    loss = nn.functional.cross_entropy(logits, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    history["loss"].append(loss.item())
    history["accuracy"].append((logits.argmax(1) == labels).float().mean().item())

print(f"loss {sum(history['loss'][-STAGE:]) / STAGE:.3f}")
