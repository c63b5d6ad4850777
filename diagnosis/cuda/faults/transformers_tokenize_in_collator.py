"""The GPU starves while the collator searches a list for each word. Fixed: a dictionary."""

import random
import sys
import tempfile
from pathlib import Path

import torch
from transformers import Trainer, TrainingArguments

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import wide_bert

LEXICON = [f"word{index:05}" for index in range(15_000)]
INDEX = {word: index for index, word in enumerate(LEXICON)}
look_up = INDEX.get if "--fixed" in sys.argv else LEXICON.index


def tokenize(text):
    ids = []
    for word in text.split():
        ids.append(look_up(word) % 1000)
    return ids


def collate(examples):
    return {
        "input_ids": torch.tensor([tokenize(example["text"]) for example in examples]),
        "labels": torch.tensor([example["label"] for example in examples]),
    }


random.seed(0)
examples = [
    {"text": " ".join(random.choices(LEXICON, k=128)), "label": index % 2}
    for index in range(40 * 5)
]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=5,
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
    )
    Trainer(wide_bert(), arguments, collate, train_dataset=examples).train()
