"""Gets SIGTERM under Lightning, which chains its own handler to the script's and then stops."""

# group: frameworks
# signal: SIGTERM tree

import logging
import signal
import time
import warnings

import _tiny
import lightning

logging.disable(logging.INFO)
warnings.simplefilter("ignore")
received = []


class Preemptible(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers, self.optimizer = _tiny.setup()

    def training_step(self, batch, index):
        if index == 20:
            print("ready", flush=True)
            while not received:
                time.sleep(0.01)
        return _tiny.loss_of(self.layers, batch)

    def configure_optimizers(self):
        return self.optimizer


signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
model, trainer = Preemptible(), lightning.Trainer(max_epochs=1, barebones=True)
try:
    trainer.fit(model, _tiny.loader())
except SystemExit as ending:
    time.sleep(0.5)
    print(type(ending).__name__, "at step", trainer.global_step, "signals", received)
_tiny.print_weights(model)
