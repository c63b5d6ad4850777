"""A Llama, a tokenizer and sentences that need no download, and a clock for `generate`."""

import random
from contextlib import nullcontext
from time import perf_counter

from timings import wrap
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SPECIAL = ["<pad>", "<eos>", "<unk>"]
PAD, EOS = 0, 1
WORDS = [f"w{number}" for number in range(29)]  # few, so that sampling often draws the eos


def make_tokenizer(padding_side="right"):
    vocabulary = {word: number for number, word in enumerate(SPECIAL + WORDS)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="<eos>",
        unk_token="<unk>",
        padding_side=padding_side,
        model_input_names=["input_ids", "attention_mask"],
    )


def make_model(width=128):
    config = LlamaConfig(
        vocab_size=len(SPECIAL) + len(WORDS),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=256,
        pad_token_id=PAD,
        eos_token_id=EOS,
        bos_token_id=None,
    )
    return LlamaForCausalLM(config)


def sentences(count, shortest, longest):
    draw = random.Random(0)
    return [" ".join(draw.choices(WORDS, k=draw.randint(shortest, longest))) for _ in range(count)]


def time_generation(model, timings):
    """Time `model.generate` as "acting", and count its requests and tokens.

    "prefill" is the first forward pass of each call, and "decode" all that follows that pass. The
    rest of "acting" is the preparation before it.
    """
    clock = _Generation(timings)
    wrap(model, "generate", clock, after=clock.count)
    # generate builds the inputs of each forward pass with this method, just before the pass,
    # and updates its arguments with the other just after.
    wrap(model, "prepare_inputs_for_generation", nullcontext(), after=clock.before_forward)
    wrap(model, "_update_model_kwargs_for_generation", nullcontext(), after=clock.after_forward)


class _Generation:
    def __init__(self, timings):
        self.timings = timings

    def __enter__(self):
        self.passes = 0
        self.timings.enter("acting")

    def before_forward(self, inputs):
        if not self.passes:
            self.prompt_length = inputs["input_ids"].shape[1]
            self.prefill_start = perf_counter()

    def after_forward(self, _):
        if not self.passes:
            self.prefill_end = perf_counter()
        self.passes += 1

    def __exit__(self, *error):
        if self.passes:
            self.timings.within["prefill"] += self.prefill_end - self.prefill_start
            self.timings.within["decode"] += perf_counter() - self.prefill_end
        self.timings.leave()

    def count(self, sequences):
        rows = sequences[:, self.prompt_length :].tolist()
        self.timings.counts.update(
            requests=1,
            sequences=len(rows),
            generation_passes=self.passes,
            prompt_tokens=len(rows) * self.prompt_length,
            generated_tokens=sum(row.index(EOS) + 1 if EOS in row else len(row) for row in rows),
            generated_tokens_with_padding=sum(map(len, rows)),
        )
