"""Fits, validates and resumes under Lightning, with a callback that lists the others."""

# group: frameworks

import logging
import warnings

import _tiny
import lightning
import torch

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.simplefilter("ignore")


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = _tiny.network()

    def training_step(self, batch):
        return _tiny.loss_of(self.layers, batch)

    def validation_step(self, batch):
        self.log("loss", _tiny.loss_of(self.layers, batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Inventory(lightning.Callback):
    def on_fit_end(self, trainer, module):
        print([type(each).__name__ for each in trainer.callbacks], trainer.callback_metrics)


checkpoint = None
for epochs in (1, 2):
    trainer = lightning.Trainer(
        max_epochs=epochs,
        accumulate_grad_batches=2,
        callbacks=[Inventory()],
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    )
    model = Regressor()
    trainer.fit(model, _tiny.loader(16, shuffle=True), _tiny.loader(4), ckpt_path=checkpoint)
    checkpoint = trainer.checkpoint_callback.best_model_path
    print(sorted(torch.load(checkpoint)), trainer.global_step)
    _tiny.print_weights(model)
