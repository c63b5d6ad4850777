"""T5 writes its pseudo-labels one source at a time; --fixed generates them in one batch."""

import sys

import torch
from transformers import T5Config, T5ForConditionalGeneration, set_seed

PER_CALL = 16 if "--fixed" in sys.argv else 1


def build() -> T5ForConditionalGeneration:
    shape = T5Config(
        vocab_size=300,
        d_model=64,
        d_kv=16,
        d_ff=128,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
    )
    return T5ForConditionalGeneration(shape)


def pseudo_labelled(translator, shards):
    for sources in shards:
        translator.eval()
        drafts = []
        for part in sources.split(PER_CALL):
            drafts.append(translator.generate(part, min_new_tokens=10, max_new_tokens=10)[:, 1:])
        translator.train()
        yield sources, torch.cat(drafts)


def self_train() -> None:
    translator = build()
    optim = torch.optim.AdamW(translator.parameters(), lr=1e-4)
    for sources, drafts in pseudo_labelled(translator, torch.randint(3, 300, (10, 16, 20))):
        for _ in range(4):
            noisy = sources.masked_fill(torch.rand(sources.shape) < 0.1, 2)
            out = translator(input_ids=noisy, labels=drafts)
            out.loss.backward()
            optim.step()
            optim.zero_grad()
        print(f"loss {out.loss.item():.3f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    set_seed(22)
    self_train()
