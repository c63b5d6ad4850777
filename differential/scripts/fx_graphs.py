"""Traces a model with fx and a backward pass with make_fx in mid-loop, and prints the graphs."""

# group: copying

import _tiny
import torch
from torch.fx.experimental.proxy_tensor import make_fx


def gradient(x):
    return torch.autograd.grad(x.sin().sum(), x)


model, optimizer = _tiny.setup()
for number, batch in enumerate(_tiny.loader()):
    _tiny.train_on(model, optimizer, batch)
    if number == 20:
        model = torch.fx.symbolic_trace(model)
        print(model.code, make_fx(gradient)(batch.requires_grad_()).code)
_tiny.print_weights(model)
