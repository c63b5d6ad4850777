"""What each of Lightning's actions means for PyTorchProfiler's steps and labels."""

from collections.abc import Iterable
from typing import NamedTuple

from stepwatch.attach.lightning_actions import split_name
from stepwatch.lightning._labels import ACTION_PREFIX

_FETCHES = {
    "train_dataloader_next": "training",
    "val_next": "validation",
    "test_next": "test",
    "predict_next": "predict",
}


class Role(NamedTuple):
    label: str | None
    kind: str = ""  # of step
    opens: bool = False
    completes: bool = False
    names_traces: bool = False
    updates: bool = False


def role_of(
    name: str, step_functions: Iterable[str], labelled: frozenset[str] | None, is_in_trainer: bool
) -> Role:
    """`labelled` is None for all actions."""
    hook = split_name(name)[2]
    step = next((each for each in step_functions if name.endswith(each)), None)
    label: str | None = ACTION_PREFIX + name
    if labelled is not None:
        label = name if name in labelled else hook if hook in labelled else step
    if name == "run_training_batch":
        return Role(label, "training", opens=True, completes=True)
    if hook in _FETCHES:
        return Role(label, _FETCHES[hook], opens=True)
    if step:
        # A closure can run a batch's training_step many times.
        is_batch = step != "training_step" or not is_in_trainer
        return Role(label, step.removesuffix("_step"), is_batch, is_batch, names_traces=True)
    return Role(label, updates=hook == "optimizer_step")
