"""Nothing is wrong: get_batch, accumulation and a short held-out check; --fixed does nothing."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

torch.set_num_threads(1)
torch.manual_seed(16)
block_size, micro_batch, accum = 64, 8, 4
corpus = {"train": torch.randint(256, (100000,)), "val": torch.randint(256, (10000,))}


def get_batch(split):
    data = corpus[split]
    starts = torch.randint(len(data) - block_size, (micro_batch,))
    return torch.stack([data[i : i + block_size] for i in starts])


llama = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=256,
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
)
optimizer = torch.optim.AdamW(llama.parameters(), lr=6e-4)

for iteration in range(1, 46):
    for _ in range(accum):
        ids = get_batch("train")
        (llama(ids, labels=ids).loss / accum).backward()
    torch.nn.utils.clip_grad_norm_(llama.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    if iteration % 15 == 0:
        llama.eval()
        with torch.no_grad():
            batches = [get_batch("val") for _ in range(4)]
            print(iteration, sum(llama(b, labels=b).loss.item() for b in batches) / 4)
        llama.train()
