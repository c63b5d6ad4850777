"""Has batches and parameters of a tensor subclass that counts each torch function call."""

# group: objects

import collections

import _tiny
import torch

calls = collections.Counter()


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        calls[torch.overrides.resolve_name(function) or function.__name__] += 1
        return super().__torch_function__(function, types, args, kwargs)


model = _tiny.network()
model[0].weight = torch.nn.Parameter(model[0].weight.detach().as_subclass(Tagged))
optimizer = torch.optim.Adam(model.parameters())
for batch in _tiny.loader(collate_fn=lambda rows: torch.stack(rows).as_subclass(Tagged)):
    _tiny.train_on(model, optimizer, batch)
print(*sorted(calls.items()), sep="\n")
_tiny.print_weights(model)
