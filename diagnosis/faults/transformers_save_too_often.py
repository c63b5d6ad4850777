"""A model with large frozen embeddings is saved after every step. Fixed: once, at the end."""

import sys
import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

STEPS = 80

if __name__ == "__main__":
    torch.set_num_threads(1)
    config = BertConfig(
        vocab_size=50_000,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=256,
    )
    model = BertForSequenceClassification(config)
    model.bert.embeddings.requires_grad_(False)
    examples = [
        {"input_ids": ids, "labels": index % 2}
        for index, ids in enumerate(torch.randint(1, 50_000, (12 * STEPS, 48)))
    ]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=STEPS,
            per_device_train_batch_size=12,
            save_steps=STEPS if "--fixed" in sys.argv else 1,
            save_total_limit=2,
        )
        Trainer(model, arguments, train_dataset=examples).train()
