"""All 268 MB of logits are copied back to read a few. Fixed: those are picked on the GPU."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import MaskedLanguageModel

VOCABULARY = 32_768


def last_predictions(logits, on_host):
    if on_host:
        logits = logits.cpu()
    return logits[:, -1].argmax(1).tolist()


torch.set_num_threads(1)
model = MaskedLanguageModel(VOCABULARY, width=1024, depth=3)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
predictions = []

for tokens in torch.randint(VOCABULARY, (40, 4, 512), device="cuda"):
    masked = tokens.masked_fill(torch.rand(tokens.shape, device="cuda") < 0.15, 0)
    logits = model(masked)
    loss = F.cross_entropy(logits.flatten(0, 1), tokens.flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    predictions += last_predictions(logits.detach(), on_host="--fixed" not in sys.argv)
print(f"{len(set(predictions))} distinct predictions")
