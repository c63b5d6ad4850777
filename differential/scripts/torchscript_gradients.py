"""Scripts a function that calls autograd.grad, and trains a traced model with it."""

# group: copying

import warnings

import _tiny
import torch

warnings.filterwarnings("ignore", ".*torch.jit.*deprecated")


@torch.jit.script
def penalty(output: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
    slope = torch.autograd.grad([output.sum()], [batch], create_graph=True)[0]
    assert slope is not None
    return slope.square().mean()


model = torch.jit.trace(_tiny.network(), torch.ones(4, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for batch in _tiny.loader():
    batch.requires_grad_()
    optimizer.zero_grad()
    (_tiny.loss_of(model, batch) + penalty(model(batch), batch)).backward()
    optimizer.step()
print(penalty.code, model.code)
_tiny.print_weights(model)
