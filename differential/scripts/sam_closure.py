"""Has a sharpness-aware optimizer that checks its closure's type and keeps state on the closure."""

# group: closures
# limit: `is` and `type()` tell the wrapper from the closure

import _tiny
import torch


class Objective:
    def __call__(self):
        model.zero_grad()
        _tiny.loss_of(model, self.batch).backward()


class Sharpness(torch.optim.SGD):
    def step(self, closure):
        seen.add((type(closure).__name__, closure is objective))
        closure.steps = getattr(closure, "steps", 0) + 1
        closure()
        shifts = [(weight, 0.05 * weight.grad.sign()) for weight in model.parameters()]
        for weight, shift in shifts:
            weight.data += shift
        closure()
        for weight, shift in shifts:
            weight.data -= shift
        super().step()


model, objective, seen = _tiny.network(), Objective(), set()
optimizer = Sharpness(model.parameters(), lr=0.01)
for batch in _tiny.loader(20):
    objective.batch = batch
    optimizer.step(objective)
print(seen, "steps", objective.steps)
_tiny.print_weights(model)
