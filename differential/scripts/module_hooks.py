"""Counts calls of its hooks, of a parametrization, and of a module's train() and parameters()."""

# group: objects

import _tiny
import torch

log = []


class Noisy(torch.nn.Module):
    def forward(self, weight):
        log.append("parametrization")
        return weight + 0.01 * torch.randn_like(weight)


class Model(torch.nn.Sequential):
    def train(self, mode=True):
        log.append(f"train({mode})")
        return super().train(mode)

    def named_parameters(self, *args, **kwargs):
        log.append("named_parameters")
        return super().named_parameters(*args, **kwargs)


model = Model(*_tiny.network())
torch.nn.utils.parametrize.register_parametrization(model[0], "weight", Noisy())
optimizer = torch.optim.RMSprop(model.parameters())
model.register_forward_hook(lambda *_: log.append("forward"))
model[2].bias.register_hook(lambda _: log.append("gradient"))
optimizer.register_step_post_hook(lambda *_: log.append("step"))
for _ in range(4):
    model.train()
    for batch in _tiny.loader(10):
        _tiny.train_on(model, optimizer, batch)
    model.eval()
print({event: log.count(event) for event in log})
_tiny.print_weights(model)
