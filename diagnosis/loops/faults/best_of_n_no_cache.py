"""Best-of-n samples are generated with the KV cache switched off; --fixed switches it on."""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel

torch.set_num_threads(1)
torch.manual_seed(5)

config = GPT2Config(
    vocab_size=200, n_positions=128, n_embd=64, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=2
)
model = GPT2LMHeadModel(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)


def propose(prompts):
    model.eval()
    return model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=True,
        num_return_sequences=4,
        min_new_tokens=20,
        max_new_tokens=20,
        pad_token_id=0,
        use_cache="--fixed" in sys.argv,
    )


for round_number in range(14):
    candidates = propose(torch.randint(3, 200, (3, 64))).view(3, 4, -1)
    score = (candidates[..., 64:] % 2 == 0).float().mean(-1)
    winners = candidates[torch.arange(3), score.argmax(1)]
    model.train()
    for _ in range(3):
        model(winners, attention_mask=torch.ones_like(winners), labels=winners).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(round_number, round(score.mean().item(), 3))
