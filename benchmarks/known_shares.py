"""A training loop whose functions time themselves. Run by sample_accuracy.py.

Arguments: the length of a Python call in seconds, the side of the matrices, the seconds to run, and
in how many phases the calls are made, 1 or 3.
"""

import json
import sys
import time
import timeit
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch

# What each function's calls are made to add up to.
SHARES = {"python_code": 0.26, "numpy_code": 0.13, "tensor_code": 0.51, "waiting": 0.10}
STEP_S = 0.02

Function = Callable[..., None]


def python_code(rounds: int) -> None:
    """Made of calls far shorter than itself, so that its frames change while they are read."""

    def double(value: int) -> int:
        return value * 2

    for _ in range(rounds):
        sum(double(value) for value in range(8))


def numpy_code(rounds: int) -> None:
    state = STATE
    for _ in range(rounds):
        state = np.clip(state + 0.01, -1, 1)


def tensor_code(rounds: int) -> None:
    for _ in range(rounds):
        MATRIX @ MATRIX


def waiting(seconds: float) -> None:
    time.sleep(seconds)


def plan(call_s: float) -> list[tuple[Function, float]]:
    """One step's calls with their arguments, each function's spread evenly among the others'."""

    def round_s(function: Function) -> float:
        return min(timeit.repeat(lambda: function(20), number=1, repeat=20)) / 20

    python_s, numpy_s, tensor_s = map(round_s, (python_code, numpy_code, tensor_code))
    python_rounds, numpy_rounds = (max(1, round(call_s / x)) for x in (python_s, numpy_s))
    # Tensor operations come between any two calls, unless one of them outlasts several calls.
    tensor_rounds = max(1, round(call_s / tensor_s))
    each_s = {
        python_code: (python_rounds, python_rounds * python_s),
        tensor_code: (tensor_rounds, tensor_rounds * tensor_s),
        numpy_code: (numpy_rounds, numpy_rounds * numpy_s),
        waiting: (max(call_s, 0.001),) * 2,
    }
    step_s = max(STEP_S, 10 * call_s)
    calls = sorted(
        ((index + 0.5) / count, order, function, argument)
        for order, (function, (argument, seconds)) in enumerate(each_s.items())
        for count in [max(1, round(step_s * SHARES[function.__name__] / seconds))]
        for index in range(count)
    )
    return [(function, argument) for _, _, function, argument in calls]


def loop(calls: list[tuple[Function, float]], duration_s: float, phases: int) -> dict[str, float]:
    """Each function's share in each phase, under a key such as "forward waiting"."""
    spent, clock = defaultdict(lambda: defaultdict(float)), time.perf_counter

    def make_calls(times: defaultdict[Function, float]) -> None:
        for function, argument in calls:
            before = clock()
            function(argument)
            times[function] += clock() - before

    # They are named so that py-spy's stacks tell the phase too.
    def in_data(_: object) -> None:
        make_calls(spent["data"])

    def in_forward() -> None:
        make_calls(spent["forward"])

    def in_backward(_: object) -> None:
        make_calls(spent["backward"])

    if phases > 1:
        WEIGHT.register_hook(in_backward)
    started = clock()
    for _ in torch.utils.data.DataLoader(range(10**6), collate_fn=in_data if phases > 1 else None):
        in_forward()
        WEIGHT.sum().backward()
        OPTIMIZER.step()
        if clock() - started > duration_s:
            break
    loop_s = clock() - started
    return {f"{x} {f.__name__}": s / loop_s for x, each in spent.items() for f, s in each.items()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    STATE, MATRIX = np.zeros(4), torch.rand(int(sys.argv[2]), int(sys.argv[2]))
    WEIGHT = torch.ones(1, requires_grad=True)
    OPTIMIZER = torch.optim.SGD([WEIGHT], lr=0.0)
    print(json.dumps(loop(plan(float(sys.argv[1])), float(sys.argv[3]), int(sys.argv[4]))))
