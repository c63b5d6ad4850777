"""Has a batch class whose `data` is a property that adds noise."""

# group: known

import torch

reads = 0


class Batch:
    def __init__(self, items):
        self.raw = torch.stack(items)

    @property
    def data(self):
        global reads
        reads += 1
        return self.raw + 0.1 * torch.randn_like(self.raw)


torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in torch.utils.data.DataLoader(list(torch.randn(64, 8)), batch_size=8, collate_fn=Batch):
    optimizer.zero_grad()
    model(batch.data).pow(2).mean().backward()
    optimizer.step()
print("weights", model.weight.sum().item(), "reads", reads)
