"""A tiny BERT classifier under the Trainer, evaluated and saved after each epoch."""

import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments


def make_examples(count):
    sentences = torch.randint(1, 1000, (count, 48))
    return [{"input_ids": ids, "labels": int(ids[0]) % 2} for ids in sentences]


def compute_metrics(prediction):
    return {"accuracy": (prediction.predictions.argmax(1) == prediction.label_ids).mean()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    config = BertConfig(
        vocab_size=1000,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=256,
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            num_train_epochs=2,
            per_device_train_batch_size=16,
            per_device_eval_batch_size=16,
            eval_strategy="epoch",
            save_strategy="epoch",
        )
        Trainer(
            BertForSequenceClassification(config),
            arguments,
            train_dataset=make_examples(16 * 50),
            eval_dataset=make_examples(16 * 5),
            compute_metrics=compute_metrics,
        ).train()
