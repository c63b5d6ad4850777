"""Runs short epochs with 16 loader workers that are not persistent."""

# group: known

import torch

torch.set_num_threads(1)
torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
options = {"batch_size": 8, "num_workers": 16, "multiprocessing_context": "fork"}
loader = torch.utils.data.DataLoader(torch.randn(256, 8), **options)
for _ in range(6):
    for batch in loader:
        model(batch).sum().backward()
print("gradients", model.weight.grad.tolist())
