"""Saves a plot each epoch with TkAgg, whose finalizers must run on the main thread."""

# group: known
# display: virtual

import time
import tkinter

import matplotlib.pyplot as plt
import torch

tkinter.Tk().destroy()  # with no display, matplotlib would quietly use Agg
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(torch.randn(400, 8), batch_size=8)
losses = []
for _ in range(8):
    for batch in loader:
        optimizer.zero_grad()
        loss = model(batch).pow(2).mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        time.sleep(0.01)  # stands for a real model's work
    plt.figure()
    plt.plot(losses)
    plt.savefig("loss.png")
    plt.close()
print("done", plt.get_backend())
