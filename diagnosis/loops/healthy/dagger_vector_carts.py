"""Healthy: DAgger drives briefly, then trains long on all it has seen; --fixed is ignored."""

from collections.abc import Iterator

import gymnasium
import torch
from torch import Tensor, nn


def expert(states: Tensor) -> Tensor:
    return (states[:, 2] + 0.5 * states[:, 3] > 0).long()


def laps(carts: gymnasium.vector.VectorEnv, pupil: nn.Module) -> Iterator[Tensor]:
    states, _ = carts.reset(seed=27)
    while True:
        visited = []
        pupil.eval()
        for _ in range(16):
            visited.append(torch.tensor(states))
            with torch.no_grad():
                pushes = pupil(visited[-1]).argmax(1)
            states, *_ = carts.step(pushes.numpy())
        pupil.train()
        yield torch.cat(visited)


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(27)
    pupil = nn.Sequential(
        nn.Linear(4, 384), nn.Mish(), nn.Linear(384, 384), nn.Mish(), nn.Linear(384, 2)
    )
    optim = torch.optim.Adam(pupil.parameters(), lr=5e-4)
    driving = laps(gymnasium.make_vec("CartPole-v1", 8, vectorization_mode="sync"), pupil)
    archive = torch.empty(0, 4)
    for lesson in range(16):
        archive = torch.cat([archive, next(driving)])
        answers = expert(archive)
        for rows in torch.randint(len(archive), (40, 256)):
            mistake = nn.functional.cross_entropy(pupil(archive[rows]), answers[rows])
            optim.zero_grad()
            mistake.backward()
            optim.step()
        print(f"lesson {lesson}: {mistake.item():.4f}")


if __name__ == "__main__":
    main()
