"""Nothing is wrong: a list of texts is embedded in batches by BERT; --fixed changes nothing."""

import random

import torch
from transformers import BertConfig, BertModel

torch.set_num_threads(1)
torch.manual_seed(18)
random.seed(18)

vocab = {f"w{i}": i + 1 for i in range(999)}
words = list(vocab)
tickets = [" ".join(random.choices(words, k=random.randint(30, 48))) for _ in range(1500)]
encoder = BertModel(
    BertConfig(
        vocab_size=1000,
        hidden_size=160,
        num_hidden_layers=3,
        num_attention_heads=4,
        intermediate_size=640,
    )
).eval()


def encode(texts):
    rows = [[vocab[w] for w in text.split()] for text in texts]
    longest = max(map(len, rows))
    return torch.tensor([row + [0] * (longest - len(row)) for row in rows])


@torch.no_grad()
def embeddings(texts, batch_size=16):
    for start in range(0, len(texts), batch_size):
        ids = encode(texts[start : start + batch_size])
        hidden = encoder(ids, attention_mask=ids > 0).last_hidden_state
        yield torch.nn.functional.normalize(hidden[:, 0], dim=1)


index = torch.cat(list(embeddings(tickets)))
print("closest to the first ticket:", (index[1:] @ index[0]).argmax().item() + 1)
