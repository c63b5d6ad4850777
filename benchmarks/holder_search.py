"""For how long the search for a leak's holder pauses training, among a million objects.

Each script times its own steps, which do nothing but leak, so a pause is a step's whole time.
"""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from results import Result

OBJECTS, STEPS, ROUNDS = 1_000_000, 400, 3
LIMIT_S = 1.0  # for the longest pause, and for all of them together
NOTICED_S = 0.005  # from which a step counts as a pause, which is less than any search takes
FELT_S = 0.1  # which only one pause may exceed
HEAPS = {
    "rows": "a list beside a million rows",
    "itself": "a list of a million objects",
    "tree": "a list beside a tree of a million",
    "cycles": "cycles beside a million rows",
    "library": "a library's list, a million rows",
}


class Node:
    def __init__(self, depth: int) -> None:
        self.left, self.right = (Node(depth - 1), Node(depth - 1)) if depth else (None, None)


class Frame:
    def __init__(self, pixels: object) -> None:
        self.pixels, self.itself = pixels, self


def _train(name: str, out: str) -> None:
    import gc

    import torch

    import stepwatch

    gc.disable()  # or the script's own collections would pass for our pauses
    torch.set_num_threads(1)
    heap = Node(19) if name == "tree" else [{"tokens": [at]} for at in range(OBJECTS // 2)]
    kept, torch.nn.figures = heap if name == "itself" else [], []
    gc.collect()
    model, times_s = torch.nn.Linear(4, 1), []
    with stepwatch.profile(out, quiet=True, census=False) as profiler:
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(STEPS):
            start = time.perf_counter()
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            times_s.append(time.perf_counter() - start)
            if name == "cycles":
                Frame(torch.ones(250_000))
            elif name == "itself":
                kept.extend({"tokens": bytes(400)} for _ in range(1500))
            else:
                (torch.nn.figures if name == "library" else kept).append(torch.ones(250_000))
            time.sleep(0.005)
    found = [each.holder for each in profiler.report().findings if each.holder]
    print(found[0] if found else "nothing", *times_s[3:])


def measure(scratch: Path, peers: Path) -> Iterator[Result]:
    holders = {"itself": "heap", "cycles": "Frame.pixels", "library": "torch.nn.figures"}
    for name, title in HEAPS.items():
        rounds = []
        for index in range(ROUNDS):
            command = [sys.executable, __file__, name, scratch / f"{name}-{index}"]
            holder, *times = subprocess.check_output(command, text=True).split()
            times_s = sorted(map(float, times))
            pauses_s = [each for each in times_s if each > NOTICED_S]
            rounds.append((times_s[-1], times_s[-2], sum(pauses_s), holder))
        longest_s, next_s, total_s = (max(each[at] for each in rounds) for at in range(3))
        is_found = all(each[3] == holders.get(name, "kept") for each in rounds)
        figure = f"{longest_s:.2f}, {next_s:.2f}, all {total_s:.2f} s" + ", not found" * (
            not is_found
        )
        holds = is_found and total_s < LIMIT_S and next_s < FELT_S
        yield Result(f"Pauses: {title}", figure, f"< {LIMIT_S:g} s, once", holds)


if __name__ == "__main__":
    _train(*sys.argv[1:])
