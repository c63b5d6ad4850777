"""The Trainer's defaults: its check for a NaN loss waits for the busy GPU on every step."""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import Trainer, TrainingArguments

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import wide_bert

examples = [
    {"input_ids": ids, "labels": index % 2}
    for index, ids in enumerate(torch.randint(1, 1000, (40 * 16, 256)))
]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=16,
        save_strategy="no",
        report_to="none",
    )
    Trainer(wide_bert(), arguments, train_dataset=examples).train()
