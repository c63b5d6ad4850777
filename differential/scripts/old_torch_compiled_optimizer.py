"""Steps a custom optimizer under torch.compile(fullgraph=True)."""

# group: known

import torch


class Sign(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            each.add_(each.grad.sign(), alpha=-0.01)


model = torch.nn.Linear(8, 1)
optimizer = Sign(model.parameters(), {})
step = torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)
model(torch.ones(8)).sum().backward()
step()
print("done")
