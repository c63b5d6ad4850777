"""Healthy: short cached, batched answers are reused for many updates; --fixed is ignored."""

from dataclasses import dataclass

import torch
from transformers import Qwen2Config, Qwen2ForCausalLM, set_seed

PROMPT, ANSWER, GROUP = 24, 3, 8


@dataclass
class Experience:
    tokens: torch.Tensor
    advantage: torch.Tensor
    first_logp: torch.Tensor | None = None


def grade(tokens: torch.Tensor) -> torch.Tensor:
    return (tokens[:, PROMPT:] % 4 == tokens[:, :1] % 4).float().mean(1)


def gather(lm: Qwen2ForCausalLM) -> Experience:
    questions = torch.randint(1, 128, (2, PROMPT)).repeat_interleave(GROUP, 0)
    tokens = lm.generate(
        questions,
        attention_mask=torch.ones_like(questions),
        do_sample=True,
        max_new_tokens=ANSWER,
        pad_token_id=0,
    )
    marks = grade(tokens).view(-1, GROUP)
    return Experience(tokens, (marks - marks.mean(1, keepdim=True)).view(-1, 1))


def clipped_objective(lm: Qwen2ForCausalLM, xp: Experience) -> torch.Tensor:
    logits = lm(xp.tokens).logits[:, PROMPT - 1 : -1]
    logp = logits.log_softmax(-1).gather(2, xp.tokens[:, PROMPT:, None])[..., 0]
    if xp.first_logp is None:
        xp.first_logp = logp.detach()
    ratio = (logp - xp.first_logp).exp()
    return -torch.minimum(ratio * xp.advantage, ratio.clamp(0.8, 1.2) * xp.advantage).mean()


def main() -> None:
    torch.set_num_threads(1)
    set_seed(28)
    lm = Qwen2ForCausalLM(
        Qwen2Config(
            vocab_size=128,
            hidden_size=128,
            intermediate_size=384,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
        )
    )
    adamw = torch.optim.AdamW(lm.parameters(), lr=2e-5)
    for _ in range(12):
        xp = gather(lm)
        for _ in range(14):
            clipped_objective(lm, xp).backward()
            adamw.step()
            adamw.zero_grad()
        print("mean mark", grade(xp.tokens).mean().item())


if __name__ == "__main__":
    main()
