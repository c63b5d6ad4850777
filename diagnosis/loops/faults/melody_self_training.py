"""Melodies are decoded one by one, note by note; --fixed decodes the whole set as one batch."""

import argparse
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Settings:
    together: bool
    pitches: int = 48
    bars: int = 24
    melodies: int = 24
    generations: int = 24


class Composer(nn.Module):
    def __init__(self, cfg: Settings) -> None:
        super().__init__()
        self.notes = nn.Embedding(cfg.pitches, 64)
        self.position = nn.Parameter(torch.zeros(cfg.bars, 64))
        self.block = nn.TransformerEncoderLayer(64, 4, 192, dropout=0.0, batch_first=True)
        self.readout = nn.Linear(64, cfg.pitches)

    def forward(self, tune: Tensor) -> Tensor:
        n = tune.size(1)
        mask = nn.Transformer.generate_square_subsequent_mask(n)
        return self.readout(self.block(self.notes(tune) + self.position[:n], mask, is_causal=True))


class Studio:
    def __init__(self, cfg: Settings) -> None:
        self.cfg = cfg
        self.composer = Composer(cfg)
        self.updater = torch.optim.AdamW(self.composer.parameters(), lr=2e-3)

    @torch.no_grad()
    def improvise(self, tune: Tensor) -> Tensor:
        while tune.size(1) < self.cfg.bars:
            odds = self.composer(tune)[:, -1].softmax(-1)
            tune = torch.cat([tune, odds.multinomial(1)], dim=1)
        return tune

    def rehearse(self, tunes: Tensor) -> None:
        for _ in range(8):
            logits = self.composer(tunes[:, :-1])
            nn.functional.cross_entropy(logits.mT, tunes[:, 1:]).backward()
            self.updater.step()
            self.updater.zero_grad()

    def work(self) -> None:
        for generation in range(self.cfg.generations):
            openings = torch.randint(self.cfg.pitches, (self.cfg.melodies, 1))
            groups = [openings] if self.cfg.together else openings.split(1)
            tunes = torch.cat([self.improvise(group) for group in groups])
            leaps = tunes.diff().abs().float().mean(1)
            self.rehearse(tunes[leaps.argsort()[:12]])
            print(f"generation {generation}: mean leap {leaps.mean():.1f}")


if __name__ == "__main__":
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--fixed", action="store_true")
    torch.set_num_threads(1)
    torch.manual_seed(21)
    Studio(Settings(together=cli.parse_args().fixed)).work()
