"""Compiles TorchScript code that calls torch.save, which TorchScript knows by identity."""

# group: known

import torch


class Net(torch.nn.Module):
    def forward(self, x):
        if bool(x.isnan().any()):
            torch.save(x, "bad_batch.pt")
        return x * 2


torch.jit.script(Net())(torch.ones(2))
print("done")
