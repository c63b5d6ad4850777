"""Accumulates gradients under accelerate, whose loader reads ahead, and resumes in mid-epoch."""

# group: frameworks

import logging

import _tiny
from accelerate import Accelerator

logging.disable(logging.WARNING)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
model, optimizer, loader = accelerator.prepare(*_tiny.setup(), _tiny.loader(20, shuffle=True))


def epoch(batches):
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(_tiny.loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
        print("U" if accelerator.sync_gradients else ".", end="")
    _tiny.print_weights(model)


epoch(loader)
accelerator.save_state("state")
epoch(loader)
accelerator.load_state("state")
epoch(accelerator.skip_first_batches(loader, 7))
