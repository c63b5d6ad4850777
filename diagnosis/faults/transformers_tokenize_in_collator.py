"""The collator tokenises in Python, under gradient accumulation. Fixed: tokenised beforehand."""

import random
import string
import sys
import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

LETTERS = string.ascii_lowercase
PIECES = [a + b for a in LETTERS for b in LETTERS[::2]] + list(LETTERS)


def split_into_pieces(text):
    ids = []
    while text:
        for index, piece in enumerate(PIECES):
            if text.startswith(piece):
                ids.append(index)
                text = text[len(piece) :]
                break
    return ids[:48]


def collate(examples):
    ids = [example.get("ids") or split_into_pieces(example["text"]) for example in examples]
    labels = [example["label"] for example in examples]
    return {"input_ids": torch.tensor(ids), "labels": torch.tensor(labels)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    examples = [
        {"text": "".join(random.choices(LETTERS, k=140)), "label": index % 2}
        for index in range(8 * 4 * 26)
    ]
    if "--fixed" in sys.argv:
        for example in examples:
            example["ids"] = split_into_pieces(example["text"])
    config = BertConfig(
        vocab_size=len(PIECES),
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=256,
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            num_train_epochs=1,
            per_device_train_batch_size=8,
            gradient_accumulation_steps=4,
            remove_unused_columns=False,
            save_strategy="no",
        )
        model = BertForSequenceClassification(config)
        Trainer(model, arguments, data_collator=collate, train_dataset=examples).train()
