"""Tensor slices and a hand-written update: no module, loader or optimizer."""

import torch

torch.set_num_threads(1)
BATCH = 512
inputs, labels = torch.randn(BATCH * 16, 256), torch.randint(10, (BATCH * 16,))
w1 = (torch.randn(256, 768) / 16).requires_grad_()
w2 = (torch.randn(768, 512) / 28).requires_grad_()
w3 = (torch.randn(512, 10) / 23).requires_grad_()

for step in range(200):
    start = step % 16 * BATCH
    x, y = inputs[start : start + BATCH], labels[start : start + BATCH]
    hidden = torch.tanh(x @ w1)
    logits = torch.relu(hidden @ w2) @ w3
    loss = -logits.log_softmax(1)[torch.arange(BATCH), y].mean()
    loss.backward()
    with torch.no_grad():
        for weight in (w1, w2, w3):
            weight -= 0.01 * weight.grad
            weight.grad = None
