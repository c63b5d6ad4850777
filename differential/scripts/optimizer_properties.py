"""Has a wrapping optimizer that counts reads of param_groups and of attributes that it lacks."""

# group: objects

import _tiny
import torch


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.reads = inner, []

    @property
    def param_groups(self):
        self.reads.append("param_groups")
        return self.inner.param_groups

    def __getattr__(self, name):
        self.reads.append(name)
        return getattr(self.inner, name)

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.param_groups[0]["lr"] *= 0.99
        self.inner.step()


model, inner = _tiny.setup()
optimizer = Wrapper(inner)
for batch in _tiny.loader():
    _tiny.train_on(model, optimizer, batch)
print({name: optimizer.reads.count(name) for name in optimizer.reads}, sorted(vars(optimizer)))
_tiny.print_weights(model)
