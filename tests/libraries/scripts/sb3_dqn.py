"""Stable-Baselines3's DQN on CartPole, which fills its buffer at random before it learns.

"acting" is `policy.predict`, so the choice of a random action is part of "collecting".
"learning" is all of `train()`, and "filling" is the time before the first `train()`.
"""

import os
from time import perf_counter

import torch
from stable_baselines3 import DQN
from timings import Timings, wrap

LEARNING_STARTS = 3000
TOTAL_STEPS = 7000


def main():
    torch.set_num_threads(1)
    os.environ["SB3_LOGDIR"] = "logs"  # the default is a new temporary directory
    model = DQN(
        "MlpPolicy",
        "CartPole-v1",
        learning_starts=LEARNING_STARTS,
        buffer_size=10_000,
        target_update_interval=500,
        seed=0,
        device="cpu",
    )

    timings = Timings()

    def collected(_):
        if not timings.calls["learning"]:
            timings.within["filling"] = perf_counter() - timings.start

    wrap(model.get_env(), "reset", timings.part("environment"))
    wrap(model.get_env(), "step", timings.part("environment"))
    wrap(model.policy, "predict", timings.part("acting"))
    wrap(model, "collect_rollouts", timings.part("collecting"), after=collected)
    wrap(model, "train", timings.part("learning"), after=lambda _: timings.mark())
    wrap(model.replay_buffer, "sample", timings.figure("replay"))
    wrap(model.policy.optimizer, "step", timings.figure("optimizer"))

    model.learn(total_timesteps=TOTAL_STEPS)

    updates = timings.calls["optimizer"]
    timings.report(
        env_steps=model.num_timesteps,
        updates=updates,
        batches=updates,
        samples=updates * model.batch_size,
    )


if __name__ == "__main__":
    main()
