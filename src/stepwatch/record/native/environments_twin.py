"""The C core's counts of environments' steps, in Python."""

from dataclasses import dataclass


@dataclass
class _Stepped:
    """An environment's id, with calls of its `step` and their transitions."""

    environment: int = 0
    calls: int = 0
    steps: int = 0


_all, _chosen, _latest = _Stepped(), _Stepped(), _Stepped()


def count_step(environment: int, transitions: int) -> None:
    if environment != _latest.environment:
        _latest.environment, _latest.calls, _latest.steps = environment, 0, 0
    for each in (_all, _chosen if environment == _chosen.environment else _latest):
        each.calls += 1
        each.steps += transitions


def choose_environment() -> None:
    _chosen.environment = _latest.environment
    _chosen.calls += _latest.calls
    _chosen.steps += _latest.steps
    _latest.calls = _latest.steps = 0


def get_environment_counts() -> tuple[int, int, int, int]:
    return _all.calls, _all.steps, _chosen.calls, _chosen.steps


def forget() -> None:
    for each in (_all, _chosen, _latest):
        each.environment = each.calls = each.steps = 0
