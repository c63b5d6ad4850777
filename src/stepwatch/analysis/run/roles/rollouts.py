"""Which part of a rollout a stack is in: acting, the environment, or the rest of that loop."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from stepwatch.analysis.run.roles.closed_loops import ClosedLoop
from stepwatch.analysis.run.roles.statements import (
    Place,
    Statements,
    above_training,
    is_environments,
    is_training,
)
from stepwatch.analysis.run.samples import Samples
from stepwatch.analysis.stacks import Stack
from stepwatch.store.records import Function
from stepwatch.store.rows import (
    BACKWARD,
    ENVIRONMENT,
    FORWARD,
    OPTIMIZER,
    OTHER,
    ROLLOUT,
    VALIDATION,
)

_Line = tuple[Function, int]

# Stacks are read while they change. Less of all acting, or of a function's, may come from that.
_STRAY, _OF_THE_COMMONEST = 0.02, 0.1


class Rollout(NamedTuple):
    """One use of a loop that acts or generates. Training and evaluation may share the loop."""

    loop: Hashable
    callers: Hashable
    has_environment: bool


class StackRole(NamedTuple):
    """The phase of a stack, and the rollout that it is in."""

    phase: int
    rollout: Rollout | None = None


class HookedRollouts:
    """Around an environment that has hooks. All before its step passed for acting."""

    def __init__(self, samples: Samples, statements: Statements, is_guided: bool) -> None:
        self._statements, self._is_guided = statements, is_guided
        self._acting_lines = _acting_lines(samples, is_guided)
        self._training = samples.functions(samples.where(is_training))

    def role(self, stack: Stack, phase: int) -> StackRole | None:
        frames = stack.outside_model.frames
        for depth, frame in reversed(list(enumerate(frames))):
            if (lines := self._acting_lines.get(frame.function)) is None:
                continue
            if self._is_guided:
                return StackRole(ROLLOUT) if frame.line in lines and phase == FORWARD else None
            if phase in (FORWARD, VALIDATION) and frame.function in self._training:
                return None
            if phase != ENVIRONMENT:
                phase = ROLLOUT if frame.line in lines or stack.in_model else OTHER
            place = self._statements.place_of(frame)
            loops = place.flow.loops_around(place.at)[:1] if place else []
            return StackRole(
                phase, Rollout((frame.function, *loops), tuple(x[:2] for x in frames[:depth]), True)
            )
        is_beside = phase == ROLLOUT and self._acting_lines and not stack.in_model
        return StackRole(OTHER) if is_beside else None


class HandWrittenRollouts:
    """In closed loops, and wherever else their simulators run: in a reset, or to fill a buffer."""

    def __init__(self, samples: Samples, statements: Statements, closed: list[ClosedLoop]) -> None:
        self._statements = statements
        self._at = {
            Place(each.call.flow, at): (each, phase)
            for each in closed
            for at, phase in each.phases.items()
        }
        self._beside_acting = {
            Place(each.call.flow, at)
            for each in closed
            for body in each.call.flow.loops_around(each.call.at)[: each.has_environment]
            for at in body
        } - statements.calling
        stepping = {place for place, (_, phase) in self._at.items() if phase == ENVIRONMENT}
        self._simulators = {
            helper
            for stack in samples.stacks
            for place in stepping.intersection(statements.path(stack))
            if (helper := statements.helper_of(stack, place)) and not helper.package
        }
        leading = samples.functions(samples.where(lambda x: x.in_model or is_training(x)))
        self._simulators -= leading
        self._classes = set(map(_class_of, self._simulators)) - {None, *map(_class_of, leading)}

    def role(self, stack: Stack, phase: int) -> StackRole | None:
        path = self._statements.path(stack)
        for depth, place in reversed(list(enumerate(path))):
            if place in self._at:
                closed, phase = self._at[place]
                call = closed.call
                phase = ROLLOUT if phase == ENVIRONMENT and stack.in_model else phase
                loop = call.flow, *call.flow.loops_around(call.at)[:1]
                return StackRole(phase, Rollout(loop, path[:depth], closed.has_environment))
        functions = () if stack.in_model else (frame.function for frame in stack.own)
        if any(x in self._simulators or _class_of(x) in self._classes for x in functions):
            return StackRole(ENVIRONMENT)
        # Such as the calls of eval() and train() around the acting.
        is_beside = phase == VALIDATION and path and path[-1] in self._beside_acting
        return StackRole(OTHER) if is_beside else None


def _class_of(function: Function) -> tuple[str, str] | None:
    name = function.qualified_name.rpartition(".")[0]
    is_a_method = name and not name.endswith("<locals>") and function.name != "__init__"
    return (function.file, name) if is_a_method else None


def _acting_lines(samples: Samples, is_guided: bool) -> dict[Function, set[int]]:
    """In each function that calls both: the lines from the model's call to the environment's."""

    def above_the_environment(stack: Stack) -> list[_Line]:
        last = max((at for at, x in enumerate(stack.frames) if is_environments(x)), default=0)
        return [(frame.function, frame.line) for frame in stack.frames[:last]]

    def above_the_model(stack: Stack) -> list[_Line]:
        frames = (x for x in stack.outside_model.frames if x.function in stepping)
        deepest = [(x.function, x.line) for x in frames if x.line not in stepping[x.function]][-1:]
        # Under a trainer both calls of the model are forward. Acting comes before the step.
        return [
            x
            for x in deepest
            if x not in training and (not is_guided or x[1] < max(stepping[x[0]]))
        ]

    stepping = _usual(samples.count_by(above_the_environment, samples.in_phases(ENVIRONMENT)))
    counts = samples.count_by(
        lambda stack: [(x.function, x.line) for x in above_training(stack).frames],
        samples.in_phases(BACKWARD, OPTIMIZER),
    )
    training = {(function, line) for function, lines in _usual(counts).items() for line in lines}
    acting = samples.in_phases(FORWARD if is_guided else ROLLOUT) & samples.where(
        lambda stack: stack.in_model
    )
    counts = samples.count_by(above_the_model, acting)
    least = _STRAY * counts.total()
    found: defaultdict[Function, set[int]] = defaultdict(set)
    for function, lines in _usual(Counter({x: n for x, n in counts.items() if n >= least})).items():
        for line in lines:
            until = min((each for each in stepping[function] if each > line), default=line + 1)
            found[function] |= set(range(line, until))
    return dict(found)


def _usual(counts: Counter[_Line]) -> dict[Function, set[int]]:
    """Each function's lines, less those that only a stack read in mid-change would show."""
    most: dict[Function, int] = {}
    lines: defaultdict[Function, set[int]] = defaultdict(set)
    for (function, line), count in counts.most_common():
        if count >= _OF_THE_COMMONEST * most.setdefault(function, count):
            lines[function].add(line)
    return dict(lines)
