"""A small model answers one prompt at a time, and can't keep the GPU busy. Fixed: 8 at a time."""

import sys
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import llama

transformers.logging.set_verbosity_error()
at_once = 8 if "--fixed" in sys.argv else 1
model = llama(width=512, depth=4, new_tokens=24)

answers = []
for prompts in torch.randint(2, 999, (24, 32)).split(at_once):
    tokens = model.generate(prompts.cuda(), do_sample=False)
    answers += tokens.tolist()
print(f"{len(answers)} answers")
