"""A TrainerCallback sorts all the weights after every step. Fixed: the callback is left out."""

import sys
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


def weight_percentiles(model):
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    ordered = weights.abs().sort().values
    return [ordered[len(ordered) * percent // 100].item() for percent in (1, 50, 99)]


class WeightMonitor(TrainerCallback):
    def __init__(self):
        self.history = []

    def on_step_end(self, args, state, control, model, **kwargs):
        self.history.append(weight_percentiles(model))


if __name__ == "__main__":
    torch.set_num_threads(1)
    config = GPT2Config(
        vocab_size=500,
        n_positions=64,
        n_embd=96,
        n_layer=2,
        n_head=4,
        bos_token_id=0,
        eos_token_id=0,
    )
    examples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1, 500, (8 * 76, 64))]
    callbacks = [] if "--fixed" in sys.argv else [WeightMonitor()]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, use_cpu=True, num_train_epochs=1, save_strategy="no")
        model = GPT2LMHeadModel(config)
        Trainer(model, arguments, train_dataset=examples, callbacks=callbacks).train()
