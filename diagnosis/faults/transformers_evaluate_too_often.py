"""The whole evaluation set is run every four steps. Fixed: once, at the end."""

import sys
import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

STEPS = 64


def make_examples(count):
    return [{"input_ids": ids, "labels": ids} for ids in torch.randint(1, 500, (count, 64))]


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
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=STEPS,
            eval_strategy="steps",
            eval_steps=STEPS if "--fixed" in sys.argv else 4,
            save_strategy="no",
        )
        Trainer(
            GPT2LMHeadModel(config),
            arguments,
            train_dataset=make_examples(8 * STEPS),
            eval_dataset=make_examples(96),
        ).train()
