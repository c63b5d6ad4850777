"""A hand-written simulator, whose 16 walkers each get a call of the policy. Fixed: one for all."""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from models import FEATURES, ActorCritic, clipped_loss, sample

AT_ONCE = 16 if "--fixed" in sys.argv else 1


class Walkers:
    def __init__(self, count):
        self.trails = [[0.0] * FEATURES for _ in range(count)]

    def move(self, actions):
        for trail, action in zip(self.trails, actions, strict=True):
            trail[:] = [0.9 * each + action - 1.5 for each in trail]
        return self.trails, [-abs(trail[0]) for trail in self.trails]


def collect(walkers):
    transitions, trails = [], walkers.trails
    for _ in range(16):
        state = torch.tensor(trails, device="cuda")
        with torch.no_grad():
            logits, _ = agent(state)
        action = sample(logits)
        trails, rewards = walkers.move(action.tolist())
        transitions.append((state, action, logits, torch.tensor(rewards, device="cuda")))
    return transitions


agent = ActorCritic(width=512, depth=6)
optimizer = torch.optim.Adam(agent.parameters(), lr=3e-4)
groups = [Walkers(AT_ONCE) for _ in range(16 // AT_ONCE)]

for _ in range(24):
    transitions = [each for walkers in groups for each in collect(walkers)]
    states, actions, old_logits, returns = map(torch.cat, zip(*transitions, strict=True))
    for _ in range(4):
        logits, values = agent(states)
        loss = clipped_loss(logits, values, actions, old_logits, returns)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print(f"final loss {loss.item():.3f}")
