"""Each token takes the whole prompt through a wide model again. Fixed: with the KV cache."""

import sys
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import llama

transformers.logging.set_verbosity_error()
model = llama(width=2048, depth=2, new_tokens=16)

answers = []
for prompts in torch.randint(2, 999, (48, 256)).split(4):
    tokens = model.generate(prompts.cuda(), do_sample=False, use_cache="--fixed" in sys.argv)
    answers += tokens.tolist()
print(f"{len(answers)} answers")
