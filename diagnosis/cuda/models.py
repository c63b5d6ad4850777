"""Models and synthetic data that the CUDA scripts share."""

import itertools

import torch
from torch import nn
from torch.utils.data import TensorDataset

FEATURES = 64
CLASSES = 10


def clips(count, frames=64, device="cpu"):
    """Labelled sequences of feature vectors."""
    return TensorDataset(
        torch.randn(count, frames, FEATURES, device=device),
        torch.randint(CLASSES, (count,), device=device),
    )


def device_batches(count, batch_size, frames=64):
    """Batches that are on the GPU already."""
    inputs, labels = clips(count * batch_size, frames, "cuda").tensors
    return list(zip(inputs.split(batch_size), labels.split(batch_size), strict=True))


class ClipClassifier(nn.Module):
    """A perceptron over each frame, and a linear head over their mean."""

    def __init__(self, width=4096, depth=4):
        super().__init__()
        with torch.device("cuda"):
            self.backbone = nn.Sequential(nn.Linear(FEATURES, width), nn.GELU())
            for _ in range(depth):
                self.backbone.extend([nn.Linear(width, width), nn.GELU()])
            self.head = nn.Linear(width, CLASSES)

    def forward(self, frames):
        return self.head(self.backbone(frames).mean(1))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden):
        return hidden + self.layers(hidden)


class ResidualClassifier(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        with torch.device("cuda"):
            self.stem = nn.Linear(FEATURES, width)
            self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
            self.head = nn.Linear(width, CLASSES)

    def forward(self, frames):
        return self.head(self.blocks(self.stem(frames)).mean(1))


class MaskedLanguageModel(nn.Module):
    def __init__(self, vocabulary, width, depth):
        super().__init__()
        with torch.device("cuda"):
            self.embedding = nn.Embedding(vocabulary, width)
            self.layers = nn.Sequential(
                *(
                    nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True)
                    for _ in range(depth)
                )
            )
            self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens):
        return self.head(self.layers(self.embedding(tokens)))


def wide_bert():
    """A two-layer classifier of 100 million random weights, for 1,000 token ids."""
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        vocab_size=1000,
        hidden_size=2048,
        num_hidden_layers=2,
        num_attention_heads=32,
        intermediate_size=8192,
    )
    with torch.device("cuda"):
        return BertForSequenceClassification(config)


def llama(width, depth, new_tokens):
    """A language model with random weights, for 1,000 token ids, whose answers have one length."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=1000,
        hidden_size=width,
        num_hidden_layers=depth,
        num_attention_heads=width // 64,
        intermediate_size=4 * width,
        eos_token_id=None,
    )
    with torch.device("cuda"):
        model = LlamaForCausalLM(config).eval()
    model.generation_config.max_new_tokens = new_tokens
    # `generate` still waits for the GPU's word on whether to stop, but the emulator's is always no.
    goes_on = itertools.cycle([True] * new_tokens + [False])
    model._has_unfinished_sequences = lambda *args, **kwargs: next(goes_on)
    return model


class ActorCritic(nn.Module):
    """It gives the actions' logits, and a value."""

    def __init__(self, width, depth, actions=4):
        super().__init__()
        with torch.device("cuda"):
            self.trunk = nn.Sequential(nn.Linear(FEATURES, width), nn.Tanh())
            for _ in range(depth):
                self.trunk.extend([nn.Linear(width, width), nn.Tanh()])
            self.actor, self.critic = nn.Linear(width, actions), nn.Linear(width, 1)

    def forward(self, observations):
        hidden = self.trunk(observations)
        return self.actor(hidden), self.critic(hidden).squeeze(-1)


def sample(logits):
    """An index for each row, drawn by the Gumbel trick."""
    return (logits - torch.empty_like(logits).exponential_().log()).argmax(-1)


def clipped_loss(logits, values, actions, old_logits, returns):
    """PPO's."""
    change = (logits.log_softmax(-1) - old_logits.log_softmax(-1)).gather(-1, actions[:, None])
    ratio, advantages = change.squeeze(-1).exp(), returns - values.detach()
    gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    return (values - returns).square().mean() - gain.mean()
