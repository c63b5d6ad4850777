"""Trains a tiny GPT-2 with the transformers Trainer.

The subclass stashes each step's logits to log token accuracy, and never empties the stash.
"""

import sys
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

FIXED = "--fixed" in sys.argv
LOG_EVERY = 10


class AccuracyTrainer(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.seen_batches = []

    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        outputs = model(**inputs)
        self.seen_batches.append((outputs.logits.detach(), inputs["labels"]))  # leaks
        return (outputs.loss, outputs) if return_outputs else outputs.loss

    def log(self, logs, *args, **kwargs):
        hits = [
            (logits[:, :-1].argmax(-1) == labels[:, 1:]).float().mean().item()
            for logits, labels in self.seen_batches[-LOG_EVERY:]
        ]
        if hits:
            logs["token_accuracy"] = sum(hits) / len(hits)
        if FIXED:
            self.seen_batches.clear()
        super().log(logs, *args, **kwargs)


def main():
    torch.set_num_threads(1)
    config = GPT2Config(
        vocab_size=2048,
        n_positions=32,
        n_embd=64,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    dataset = [{"input_ids": row, "labels": row} for row in torch.randint(2048, (1000, 32))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            output_dir=folder,
            max_steps=260,
            per_device_train_batch_size=8,
            logging_steps=LOG_EVERY,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = AccuracyTrainer(GPT2LMHeadModel(config), arguments, train_dataset=dataset)
        trainer.train()


if __name__ == "__main__":
    main()
