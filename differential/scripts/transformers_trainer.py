"""Trains a tiny GPT-2 with the Trainer, and prints its callbacks, logged keys and checkpoint."""

# group: frameworks

import json
import os
from pathlib import Path

import _tiny
import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (160, 8))]
arguments = transformers.TrainingArguments(
    "out",
    num_train_epochs=2,
    per_device_train_batch_size=4,
    eval_strategy="epoch",
    logging_steps=20,
    report_to="none",
    use_cpu=True,
    disable_tqdm=True,
)
model = transformers.GPT2LMHeadModel(config)
trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:16])
trainer.remove_callback(transformers.PrinterCallback)  # it prints times
trainer.train()
state = json.loads(Path("out/checkpoint-80/trainer_state.json").read_text())
print(sorted(os.listdir("out/checkpoint-80")), sorted(state["stateful_callbacks"]))
print(sorted({key for entry in trainer.state.log_history for key in entry}))
print([entry["loss"] for entry in state["log_history"] if "loss" in entry])
print([type(callback).__name__ for callback in trainer.callback_handler.callbacks])
_tiny.print_weights(model)
