"""Lets LBFGS call a closure many times a step, and catches an exception that passes through it."""

# group: closures

import functools

import _tiny
import torch

model, evaluations = _tiny.network(), []
optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")


def evaluate(batch):
    evaluations.append(torch.is_grad_enabled())
    if len(evaluations) == 13:
        raise FloatingPointError("diverged")
    optimizer.zero_grad()
    loss = _tiny.loss_of(model, batch)
    loss.backward()
    return loss


for batch in _tiny.loader(8):
    try:
        print(optimizer.step(closure=functools.partial(evaluate, batch)).item())
    except FloatingPointError as error:
        print(repr(error), error.__context__)
print("evaluations", len(evaluations), all(evaluations))
_tiny.print_weights(model)
