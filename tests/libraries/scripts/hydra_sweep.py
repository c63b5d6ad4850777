"""A Hydra sweep in one process: `hydra_sweep.py --multirun width=32,64,128`.

Each job prepares its own data, as a job that knows nothing of the others would.
"""

from dataclasses import dataclass

import hydra
import torch
from hydra.core.config_store import ConfigStore
from sweep_trial import prepare_data, train
from timings import Timings


@dataclass
class Config:
    width: int = 64
    epochs: int = 7


ConfigStore.instance().store(name="config", node=Config)
timings = Timings()
trainings = []


@hydra.main(version_base=None, config_name="config")
def job(config):
    torch.manual_seed(0)
    with timings.part("setup"):
        datasets = prepare_data()
    accuracy, entry = train(timings, datasets, config.width, config.epochs)
    trainings.append(entry)
    return accuracy


if __name__ == "__main__":
    torch.set_num_threads(1)
    job()
    if trainings:  # there are none after --help or --cfg
        timings.report(trainings=trainings)
