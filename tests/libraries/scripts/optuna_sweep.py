"""An Optuna study of six trials in one process, each with a model of another width."""

import argparse

import optuna
import torch
from sweep_trial import prepare_data, train
from timings import Timings

WIDTHS = [16, 32, 64, 128, 256, 512]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reload", action="store_true", help="prepare the data in every trial")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    timings = Timings()
    trainings = []

    def load():
        with timings.part("setup"):
            return prepare_data()

    shared = None if args.reload else load()

    def objective(trial):
        width = trial.suggest_categorical("width", WIDTHS)
        accuracy, entry = train(timings, shared or load(), width, epochs=3)
        trainings.append(entry)
        return accuracy

    study = optuna.create_study(direction="maximize")
    for width in WIDTHS:
        study.enqueue_trial({"width": width})
    study.optimize(objective, n_trials=len(WIDTHS))
    timings.report(trainings=trainings)


if __name__ == "__main__":
    main()
