"""Stacks with their time for flame graphs and exports, and the flame graphs themselves."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from stepwatch.analysis.naming import local_name, place_of
from stepwatch.analysis.run.calls import native_name
from stepwatch.analysis.run.loop import Floats, Mask
from stepwatch.analysis.run.loop_data import LoopData
from stepwatch.analysis.run.samples import Samples
from stepwatch.analysis.run.trainings import Setup
from stepwatch.analysis.schema.parts import WAITING
from stepwatch.analysis.stacks import Frame, Stack
from stepwatch.analysis.views.view import Flame
from stepwatch.store.rows import PHASES

_SMALLEST_SHARE = 1e-4  # of a flame graph, under which a node is far narrower than a pixel


class Name(NamedTuple):
    """One frame of a flame graph: a phase, a function or an operator."""

    text: str
    kind: str  # "phase", "group", "own", "library" or "operator"
    file: str = ""
    line: int = 0

    @property
    def place(self) -> str:
        """The file and line.

        A library's function has the time of all its lines, and so has none.
        """
        if self.kind == "library":
            return os.path.basename(self.file)
        return place_of(self.file, self.line) if self.file else ""

    def __str__(self) -> str:
        return f"{self.text} ({self.place})" if self.file else self.text


Path = tuple[Name, ...]  # the outermost first
Stacks = dict[Path, float]  # seconds of self time
Profile = tuple[str, list[tuple[Path, float]]]  # a title, and samples
Cut = Callable[[Stack], Path]

PHASE_NAMES = [Name(phase, "phase") for phase in PHASES]


def whole(stack: Stack) -> Path:
    """All of a stack's frames, and the native call that it is in."""
    called = [Name(native_name(stack.callee), "library")] if stack.callee else []
    return (*map(_named, stack.frames), *called)


def brief(stack: Stack) -> Path:
    """The user's frames, and what the innermost of them calls."""
    if not stack.below_own:
        return (*map(_named, stack.own), *whole(stack)[len(stack.frames) :])
    # The way into torch or a trainer says nothing, so it is the last frame there that counts.
    called = stack.below_own[0]
    if not stack.own or stack.is_trainers_own or called.function.package == "torch":
        in_torch = [each for each in stack.below_own if each.function.package == "torch"]
        called = (in_torch or stack.below_own)[-1]
    return tuple(map(_named, (*stack.own, called)))


def _named(frame: Frame) -> Name:
    function = frame.function
    text = local_name(function)
    if frame.counts_as_own:
        return Name(text, "own", function.file, frame.line)
    return Name(text, "library", function.file, function.line)


def by_phase(samples: Samples, mask: Mask, phase_s: Floats, cut: Cut) -> Stacks:
    """The stacks under their phases, scaled to each one's exact time.

    A phase with no samples is a bare name.
    """
    stacks: Stacks = {}
    for phase in np.flatnonzero(phase_s > 0).tolist():
        found = samples.seconds_by(cut, mask & (samples.phase == phase)) or {(): 1.0}
        scale = float(phase_s[phase]) / sum(found.values())
        stacks |= {(PHASE_NAMES[phase], *path): seconds * scale for path, seconds in found.items()}
    return stacks


def waiting(seconds: float) -> Stacks:
    """The host's waiting for a device, as a stack of its own, since it is no function's time."""
    return {(Name(WAITING, "group"),): seconds} if seconds > 0 else {}


def in_order(samples: Samples, mask: Mask, phase_s: Floats) -> Iterator[tuple[Path, float]]:
    """As `by_phase`, but sample by sample. Phases with none come last."""
    paths, phases = list(map(whole, samples.stacks)), samples.phase[mask]
    sampled_s = np.bincount(phases, samples.weight_s[mask], len(PHASES))
    weight_s = samples.weight_s[mask] * (phase_s / np.maximum(sampled_s, 1e-12))[phases]
    columns = (each.tolist() for each in (phases, samples.stack[mask], weight_s))
    for phase, stack, seconds in zip(*columns, strict=True):
        yield (PHASE_NAMES[phase], *paths[stack]), seconds
    for phase in np.flatnonzero((phase_s > 0) & (sampled_s == 0)).tolist():
        yield (PHASE_NAMES[phase],), float(phase_s[phase])


def of_workers(data: LoopData, cut: Cut) -> Stacks:
    """The stacks of a loop's loader workers, without their waits for a task."""
    workers = data.workers
    return workers.samples.seconds_by(cut, workers.fetching | workers.starting)


def of_threads(data: LoopData, cut: Cut) -> Stacks:
    """The stacks of the other threads that run the user's code. The rest mostly wait."""
    samples = data.other_threads
    return samples.seconds_by(cut, samples.where(lambda stack: stack.own))


def of_setup(setup: Setup, cut: Cut) -> Stacks:
    """The stacks of the set-up before a training. One too brief for a sample is an empty stack."""
    found = setup.samples.seconds_by(cut, setup.samples.weight_s > 0)
    return found or ({(): setup.total_s} if setup.total_s else {})


def added(parts: list[Stacks], scale: float = 1.0) -> Stacks:
    total = Counter[Path]()
    for part in parts:
        total.update(part)
    return {path: seconds * scale for path, seconds in total.items()}


def flame_of(stacks: Mapping[Path, float], root: str, max_nodes: int) -> Flame:
    """A flame graph. The smallest nodes are left out, and their time stays in their parents."""
    links: dict[tuple[int, Name], int] = {}
    total_s = [sum(stacks.values())]
    for path, seconds in stacks.items():
        node = 0
        for name in path:
            node = links.setdefault((node, name), len(total_s))
            if node == len(total_s):
                total_s.append(0.0)
            total_s[node] += seconds
    largest = sorted(range(len(total_s)), key=lambda node: -total_s[node])[:max_nodes]
    kept = {node for node in largest if total_s[node] >= _SMALLEST_SHARE * total_s[0]}
    children: dict[int, list[tuple[int, Name]]] = {}
    for (parent, name), node in links.items():
        if node in kept:
            children.setdefault(parent, []).append((node, name))

    names: dict[Name, int] = {}
    flame, due = Flame([], [], [], []), [(0, Name(root, "group"), 0)]
    while due:
        node, name, depth = due.pop()
        flame.name.append(names.setdefault(name, len(names)))
        flame.depth.append(depth)
        flame.total_s.append(float(f"{total_s[node]:.6g}"))
        inner = sorted(children.get(node, []), key=lambda each: total_s[each[0]])
        due += [(*each, depth + 1) for each in inner]
    flame.names.extend((name.text, name.place, name.kind) for name in names)
    return flame
