"""Finds a library that runs the training loop, as stable-baselines3 does under `model.learn()`.

All of such a run is under one line of the script, so the library's functions take its place.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from stepwatch.analysis.stacks import Frame, Stack
from stepwatch.store.records import Function

_PARTS_OF_A_LOOP = 2  # of the three. A progress bar has only the loader, and a metric the model


class _PathToTraining(NamedTuple):
    """A library's function that the script calls, and a part of training that it leads to."""

    entry: Function
    part: str
    packages: frozenset[str]  # on the way. None if that is through the user's code again


def with_library_loops(stacks: list[Stack]) -> list[Stack]:
    """The same stacks, with `runs_loop` set on the frames of a library that runs the loop."""
    parts: defaultdict[Function, set[str]] = defaultdict(set)
    packages: defaultdict[Function, set[str]] = defaultdict(set)
    for stack in stacks:
        if stack.under_trainer is stack:  # the trainers that we know tell us their phases
            for path in _paths_to_training(stack):
                parts[path.entry].add(path.part)
                packages[path.entry] |= path.packages
    loops = {x: packages[x] for x in parts if packages[x] and len(parts[x]) >= _PARTS_OF_A_LOOP}
    return [_marked(stack, loops) for stack in stacks] if loops else stacks


def _paths_to_training(stack: Stack) -> Iterator[_PathToTraining]:
    entries: list[Function] = []
    packages: set[str] = set()  # since the user's last frame
    for frame in stack.frames:
        if frame.is_own:
            packages = set()
        elif frame.function.package != "torch":
            if frame.function.package not in sys.stdlib_module_names:
                entries += [] if packages else [frame.function]
                packages.add(frame.function.package)
        elif entries and (part := _part_of_training(frame)):
            yield from (_PathToTraining(entry, part, frozenset()) for entry in entries[:-1])
            yield _PathToTraining(entries[-1], part, frozenset(packages))
            if part != "optimizer":  # whose closure may call the model
                return


def _part_of_training(frame: Frame) -> str | None:
    if frame.calls_a_module:
        return "model"
    if frame.is_dataloader:
        return "loader"
    return "optimizer" if frame.is_torch("optim/optimizer.py") else None


def _marked(stack: Stack, loops: dict[Function, set[str]]) -> Stack:
    """One stack with its frames marked. What the user's callbacks call there stays with them."""
    frames: list[Frame] = []
    packages: set[str] = set()
    for frame in stack.frames:
        packages = set() if frame.is_own else packages or loops.get(frame.function, packages)
        frames.append(frame._replace(runs_loop=frame.function.package in packages))
    return Stack(tuple(frames))
