"""What a loop's samples and watched calls say about each statement of the user's functions."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stepwatch.analysis.run.loop import COLLECTING, Mask
from stepwatch.analysis.run.plain_code import is_logging, plain_code
from stepwatch.analysis.run.roles.flow import FunctionFlow
from stepwatch.analysis.run.samples import Samples
from stepwatch.analysis.stacks import Frame, Stack
from stepwatch.store.records import CallSite, DataFlow, Function, ModelCalls
from stepwatch.store.rows import BACKWARD, OPTIMIZER, OTHER
from stepwatch.store.samples import Trait

# A stack is read while it changes, so a few show a line that the loop has only just reached. That
# may be all there is below both of these shares: of a line's own samples, and of the commonest's.
_OF_ITS_OWN, _OF_THE_COMMONEST = 0.25, 0.1
_TRAINING_FILES = ("autograd/__init__.py", "autograd/graph.py", "optim/optimizer.py")


class Place(NamedTuple):
    """One statement of one function."""

    flow: FunctionFlow
    at: int


def within(flow: FunctionFlow, places: Iterable[Place]) -> set[int]:
    return {each.at for each in places if each.flow is flow}


class Statements:
    """Which statements lead to the model, to training or to a rollout, and what the others do."""

    def __init__(self, samples: Samples, flows: list[DataFlow], calls: list[ModelCalls]) -> None:
        self._samples = samples
        self._flows = {(x.file, x.line, x.name): FunctionFlow(x) for x in flows}
        self.path = cache(self._path)
        self._all = self._count(np.ones(len(samples), bool))
        in_passes = samples.in_phases(BACKWARD, OPTIMIZER)
        in_model = samples.where(lambda x: x.in_model and not is_logging(x)) & ~in_passes

        self.sites: defaultdict[Place, list[CallSite]] = defaultdict(list)
        for site in (site for each in calls for site in each.sites):
            for place in self._places(site.callers):
                self.sites[place].append(site)
        self.calling = self._sure(self._count(in_model)) | set(self.sites)
        calls_last = samples.count_by(self._in_last_call, in_model)
        self._passing_arguments = {place for place in calls_last if place in self.calling}
        updating = samples.count_by(lambda stack: self._path(above_training(stack)), in_passes)
        self.training = self._sure(updating)
        self.training |= {x for each in calls for x in self._places(each.backward_callers)}
        hooked = samples.where(lambda x: is_generating(x) or any(map(is_environments, x.frames)))
        self.collecting = self._sure(self._count(samples.in_phases(*COLLECTING) & hooked))
        self._without_gradients = self._count(in_model & samples.where(_shows_no_grad))

        # Python code is looked for only in a step's phases, and a rollout may pass for validation.
        in_a_step = replace(samples, phase=np.full(len(samples), OTHER, np.uint8))
        self.plain = self._count(plain_code(in_a_step) & ~in_model)
        self._helping = samples.count_by(self._callers_of_a_helper, ~in_model)

    def plain_share(self, place: Place) -> float:
        return self.plain[place] / max(1, self._all[place])

    def calls_a_helper(self, place: Place) -> bool:
        return self._helping[place] > self._all[place] / 2

    def has_helper_beside_the_model(self, place: Place) -> bool:
        return self._helping[place] > 0 and self.plain[place] > self._helping[place] / 2

    def lacks_gradients(self, place: Place) -> bool:
        if sites := self.sites.get(place):
            return not all(each.has_gradients for each in sites)
        return self._without_gradients[place] > 0

    def takes_tokens(self, place: Place) -> bool:
        return any(each.tokens for each in self.sites.get(place, ()))

    def makes_an_argument(self, stack: Stack, place: Place) -> bool:
        """Whether a stack is in `draw`, of a statement such as `learn(replay.draw())`."""
        helper = self.helper_of(stack, place)
        is_own = helper and not helper.package and not stack.in_model
        is_last = place in self._in_last_call(stack)
        return bool(is_own and place in self._passing_arguments and not is_last)

    def _in_last_call(self, stack: Stack) -> list[Place]:
        """The statements on a stack that are in their last call."""
        places = ((self.place_of(frame), frame.callee) for frame in stack.outside_model.frames)
        return [
            place
            for place, callee in places
            if place and callee.partition(".")[2] == place.flow.statements[place.at].last_call
        ]

    def helper_of(self, stack: Stack, place: Place) -> Function | None:
        """The function, other than torch's, that a stack shows a statement to have called."""
        for frame, called in pairwise(stack.frames):
            if called.function.package != "torch" and self.place_of(frame) == place:
                return called.function
        return None

    def place_of(self, frame: Frame) -> Place | None:
        function = frame.function
        flow = self._flows.get((function.file, function.line, function.name))
        at = flow.statement_at(frame.line) if flow else None
        return Place(flow, at) if flow and at is not None else None

    def _path(self, stack: Stack) -> tuple[Place, ...]:
        """The statements that a stack passes through above the model, the outermost first."""
        return tuple(filter(None, map(self.place_of, stack.outside_model.frames)))

    def _places(self, lines: Iterable[tuple[str, int]]) -> set[Place]:
        return {
            Place(flow, at)
            for file, line in lines
            for flow in self._flows.values()
            if flow.file == file and (at := flow.statement_at(line)) is not None
        }

    def _callers_of_a_helper(self, stack: Stack) -> list[Place]:
        return [place for place in self.path(stack) if self.helper_of(stack, place)]

    def _count(self, mask: Mask) -> Counter[Place]:
        return self._samples.count_by(self.path, mask)

    def _sure(self, counts: Counter[Place]) -> set[Place]:
        most = Counter[FunctionFlow]()
        for place, count in counts.items():
            most[place.flow] = max(most[place.flow], count)
        return {
            place
            for place, count in counts.items()
            if count >= _OF_ITS_OWN * self._all[place]
            or count > max(1, _OF_THE_COMMONEST * most[place.flow])
        }


def is_training(stack: Stack) -> bool:
    return bool(above_training(stack).frames)


def above_training(stack: Stack) -> Stack:
    """The frames that lead to a backward pass or an optimizer, without those in its closure."""
    for at, frame in enumerate(stack.frames):
        if any(map(frame.is_torch, _TRAINING_FILES)):
            return Stack(stack.frames[:at])
    return Stack(())


def is_generating(stack: Stack) -> bool:
    names = ((frame.function.package, frame.function.name) for frame in stack.frames)
    return ("transformers", "generate") in names


def is_environments(frame: Frame) -> bool:
    """For a sample that a hook has put in the environment: whether this is a hooked method."""
    return frame.function.name in ("step", "reset")


def _shows_no_grad(stack: Stack) -> bool:
    outside = stack.outside_model
    is_decorated = any(frame.is_torch("utils/_contextlib.py") for frame in outside.frames)
    return is_decorated or any(x.function.traits & Trait.NO_GRAD for x in outside.own[-2:])
