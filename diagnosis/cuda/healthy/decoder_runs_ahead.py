"""A hand-written decoder keeps its state and its tokens on the GPU, and never waits for it."""

import sys
from pathlib import Path

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import sample


class Recurrent(nn.Module):
    def __init__(self, vocabulary, width):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.mix, self.head = nn.Linear(width, width), nn.Linear(width, vocabulary)

    def forward(self, tokens, state):
        state = torch.tanh(self.mix(state + self.embedding(tokens)))
        return self.head(state[:, -1]), state


@torch.no_grad()
def decode(tokens):
    state, answer = torch.zeros(len(tokens), 1, 4096, device="cuda"), []
    for _ in range(32):
        logits, state = model(tokens, state)
        tokens = sample(logits)[:, None]
        answer.append(tokens)
    return torch.cat(answer, dim=1)


with torch.device("cuda"):
    model = Recurrent(1000, 4096).eval()
    prompts = torch.randint(1000, (32, 1024, 1))

answers = []
for first_tokens in prompts:
    answers.append(decode(first_tokens))
print(f"largest token {torch.cat(answers).max().item()}")
