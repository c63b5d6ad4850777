"""Fine-tunes a language model on Python's help pages, with stepwatch as a Trainer callback.

Run it with: python examples/transformers_finetune.py
The first run downloads distilgpt2 into the Hugging Face cache.
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerBase,
    Trainer,
    TrainingArguments,
)

from stepwatch.transformers import StepwatchCallback

SEQUENCE_LENGTH = 32
HELD_OUT = 8


def make_examples(tokenizer: PreTrainedTokenizerBase) -> list[dict[str, torch.Tensor]]:
    text = " ".join(" ".join(topics.values()).split())
    # Not verbose: the text is longer than the model's context only until it is cut up.
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    sequences = ids.unfold(0, SEQUENCE_LENGTH, SEQUENCE_LENGTH)
    return [{"input_ids": sequence, "labels": sequence} for sequence in sequences]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=12, help="optimizer updates")
    options = parser.parse_args()
    examples = make_examples(AutoTokenizer.from_pretrained(options.model))
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            output_dir=folder,
            max_steps=options.steps,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            logging_steps=4,
            eval_strategy="steps",
            eval_steps=options.steps,
            save_only_model=True,
            report_to=[],
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        trainer = Trainer(
            model=AutoModelForCausalLM.from_pretrained(options.model),
            args=arguments,
            train_dataset=examples[HELD_OUT:],
            eval_dataset=examples[:HELD_OUT],
            callbacks=[StepwatchCallback()],
        )
        trainer.train()


if __name__ == "__main__":
    main()
