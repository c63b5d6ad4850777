"""Real torch objects whose work takes a set time on the fake clock."""

import torch
from torch.utils.data import DataLoader, Dataset

DATA_MS, FORWARD_MS, BACKWARD_MS, OPTIMIZER_MS = 7, 3, 5, 2
STEP_MS = DATA_MS + FORWARD_MS + BACKWARD_MS + OPTIMIZER_MS


class Parts:
    def __init__(self, clock, work=None):
        self.tick = clock.tick
        self.work = work or (lambda phase, ms: clock.tick(ms))
        self.model = self.new_model()
        self.optimizer = self.new_optimizer(self.model)

    def new_model(self):
        work = self.work

        class Model(torch.nn.Linear):
            def forward(self, x):
                work("forward", FORWARD_MS)
                loss = super().forward(x).square().mean()
                if loss.requires_grad:
                    loss.register_hook(lambda _: work("backward", BACKWARD_MS))
                return loss

        return Model(4, 1)

    def new_optimizer(self, model):
        work = self.work

        class Optimizer(torch.optim.SGD):
            def step(self, closure=None):
                work("optimizer", OPTIMIZER_MS)
                return super().step(closure)

        return Optimizer(model.parameters(), lr=0.01)

    def loader(self, batches, size=2, short_by=0, data_ms=DATA_MS, **options):
        tick = self.tick

        class Samples(Dataset):
            def __len__(self):
                return batches * size - short_by

            def __getitems__(self, indices):
                tick(data_ms)
                return [torch.ones(4) for _ in indices]

        return DataLoader(Samples(), batch_size=size, **options)

    def generator(self, batches):
        for _ in range(batches):
            self.tick(DATA_MS)
            yield torch.ones(2, 4)

    def train_on(self, x):
        self.optimizer.zero_grad()
        self.model(x).backward()
        self.optimizer.step()


def training_ms(steps, updates=None, **more):
    phases = {
        "data": steps * DATA_MS,
        "forward": steps * FORWARD_MS,
        "backward": steps * BACKWARD_MS,
        "optimizer": (steps if updates is None else updates) * OPTIMIZER_MS,
    }
    return {name: ms for name, ms in (phases | more).items() if ms}
