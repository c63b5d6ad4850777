"""The novelty reward re-fingerprints the whole library per string; --fixed does that once."""

import random
import sys

import torch
from torch import nn

ALPHABET = "^CNOSFcno()=#123"
LENGTH = 20


class Writer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(len(ALPHABET), 32)
        self.rnn = nn.GRU(32, 160, batch_first=True)
        self.out = nn.Linear(160, len(ALPHABET))

    def forward(self, tokens, hidden=None):
        y, hidden = self.rnn(self.embed(tokens), hidden)
        return self.out(y), hidden


def fingerprint(text):
    bits = 0
    for i in range(len(text) - 1):
        bits |= 1 << (16 * ALPHABET.index(text[i]) + ALPHABET.index(text[i + 1]))
    return bits


class Novelty:
    def __init__(self, library, keep):
        self.library = library
        self.prints = [fingerprint(s) for s in library] if keep else None

    def __call__(self, text):
        mine = fingerprint(text)
        known = self.prints or map(fingerprint, self.library)
        return 1 - max((mine & k).bit_count() for k in known) / LENGTH


def dream(writer, n):
    tokens, hidden = [torch.zeros(n, 1, dtype=torch.long)], None
    with torch.no_grad():
        for _ in range(LENGTH):
            logits, hidden = writer(tokens[-1], hidden)
            tokens.append(torch.multinomial(logits[:, 0].softmax(-1), 1))
    return torch.cat(tokens, 1)


def main():
    torch.set_num_threads(1)
    torch.manual_seed(6)
    random.seed(6)
    library = ["".join(random.choices(ALPHABET[1:], k=40)) for _ in range(220)]
    novelty = Novelty(library, keep="--fixed" in sys.argv)
    writer = Writer()
    opt = torch.optim.Adam(writer.parameters(), 1e-3)
    for _ in range(55):
        tokens = dream(writer, 24)
        strings = ["".join(ALPHABET[i] for i in row[1:]) for row in tokens.tolist()]
        rewards = torch.tensor([novelty(s) for s in strings])
        logits, _ = writer(tokens[:, :-1])
        logp = logits.log_softmax(-1).gather(2, tokens[:, 1:, None]).sum((1, 2))
        opt.zero_grad()
        (-(rewards - rewards.mean()) * logp).mean().backward()
        opt.step()
    print("mean novelty", rewards.mean().item())


if __name__ == "__main__":
    main()
