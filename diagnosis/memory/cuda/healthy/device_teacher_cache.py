"""Distils a frozen teacher on the GPU. Its outputs are cached on the device during the first of
six epochs and reused afterwards."""

import torch
from torch import nn

BATCHES = 1000


class CachedTeacher:
    def __init__(self):
        self.net = nn.Sequential(nn.Linear(64, 2048), nn.GELU(), nn.Linear(2048, 4096)).cuda()
        self.outputs = {}

    @torch.no_grad()
    def __call__(self, index, features):
        if index not in self.outputs:
            self.outputs[index] = self.net(features).softmax(1)
        return self.outputs[index]


def main():
    torch.set_num_threads(1)
    batches = torch.randn(BATCHES, 256, 64)
    teacher = CachedTeacher()
    student = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 4096)).cuda()
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-3)
    for epoch in range(6):
        for index in torch.randperm(BATCHES).tolist():
            features = batches[index].cuda()
            loss = nn.functional.cross_entropy(student(features), teacher(index, features))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
