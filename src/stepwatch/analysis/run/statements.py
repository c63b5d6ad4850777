"""What a loop's samples and watched calls say about each statement of the user's functions."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

from stepwatch.analysis.run.flow import FunctionFlow
from stepwatch.analysis.run.loop import Mask
from stepwatch.analysis.run.plain_code import is_logging, plain_code
from stepwatch.analysis.run.samples import Samples
from stepwatch.analysis.stacks import Stack
from stepwatch.store.records import CallSite, DataFlow, Function, ModelCalls
from stepwatch.store.rows import BACKWARD, ENVIRONMENT, FORWARD, OPTIMIZER, OTHER, ROLLOUT
from stepwatch.store.samples import Trait

# A stack is read while it changes, so a few show a line that the loop has only just reached. Under
# both of these shares, of the line's own samples and of the function's commonest line, they may all.
_OF_ITS_OWN, _OF_THE_COMMONEST = 0.25, 0.1
_TRAINING_FILES = ("autograd/__init__.py", "autograd/graph.py", "optim/optimizer.py")


class Place(NamedTuple):
    """One statement of one function."""

    flow: FunctionFlow
    at: int


class Statements:
    """Which statements lead to the model or to training, and what the others spend their time in."""

    def __init__(self, samples: Samples, flows: list[DataFlow], calls: list[ModelCalls]) -> None:
        self._samples = samples
        self._flows = {(x.file, x.line, x.name): FunctionFlow(x) for x in flows}
        self.path = cache(self._path)
        self._all = self._count(np.ones(len(samples), bool))
        in_model = samples.where(lambda stack: stack.in_model and not is_logging(stack))
        in_model &= ~samples.in_phases(BACKWARD, OPTIMIZER)

        self.sites: defaultdict[Place, list[CallSite]] = defaultdict(list)
        for site in (site for each in calls for site in each.sites):
            for place in self._places(site.callers):
                self.sites[place].append(site)
        self.calling = self._sure(in_model) | set(self.sites)
        training = samples.in_phases(BACKWARD, OPTIMIZER) & samples.where(is_training)
        self.training = self._sure(training)
        self.training |= {x for each in calls for x in self._places(each.backward_callers)}
        self.collecting = self._sure(
            samples.in_phases(ROLLOUT, ENVIRONMENT) & samples.where(is_in_a_rollout_call)
        )
        self.forward = self._sure(in_model & samples.in_phases(FORWARD))
        self._without_gradients = self._count(in_model & samples.where(_shows_no_grad))

        # The test for Python code goes by the phases that hold the model's work.
        as_gaps = Samples(**{**vars(samples), "phase": np.full(len(samples), OTHER, np.uint8)})
        self.plain = self._count(plain_code(as_gaps) & ~in_model)
        self._helping = samples.count_by(self._callers_of_a_helper, ~in_model)

    def count(self, place: Place) -> int:
        return self._all[place]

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

    def helper_of(self, stack: Stack, place: Place) -> tuple[str, str] | None:
        """The file and the class, or else the function, that a statement has called."""
        for frame, called in zip(stack.frames, stack.frames[1:], strict=False):
            function = called.function
            if self._place_of(frame.function, frame.line) == place and function.package != "torch":
                return function.file, function.qualified_name.rpartition(".")[0] or function.name
        return None

    def _path(self, stack: Stack) -> tuple[Place, ...]:
        """The statements that a stack passes through above the model, the outermost first."""
        places = (self._place_of(x.function, x.line) for x in stack.outside_model.frames)
        return tuple(filter(None, places))

    def _place_of(self, function: Function, line: int) -> Place | None:
        flow = self._flows.get((function.file, function.line, function.name))
        at = flow.statement_at(line) if flow else None
        return Place(flow, at) if flow and at is not None else None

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

    def _sure(self, mask: Mask) -> set[Place]:
        counts = self._count(mask)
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
    return any(frame.is_torch(file) for frame in stack.frames for file in _TRAINING_FILES)


def is_generating(stack: Stack) -> bool:
    return any(
        (frame.function.package, frame.function.name) == ("transformers", "generate")
        for frame in stack.frames
    )


def is_in_a_rollout_call(stack: Stack) -> bool:
    return is_generating(stack) or any(x.function.name in ("step", "reset") for x in stack.frames)


def _shows_no_grad(stack: Stack) -> bool:
    outside = stack.outside_model
    is_decorated = any(frame.is_torch("utils/_contextlib.py") for frame in outside.frames)
    return is_decorated or any(x.function.traits & Trait.NO_GRAD for x in outside.own[-2:])
