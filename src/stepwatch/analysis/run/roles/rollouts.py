"""Which part of a rollout a stack is in: acting, the environment, or the rest of that loop."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from stepwatch.analysis.run.roles.closed_loops import ClosedLoop
from stepwatch.analysis.run.roles.statements import Place, Statements, is_environments, is_training
from stepwatch.analysis.run.samples import Samples
from stepwatch.analysis.stacks import Stack
from stepwatch.store.records import Function
from stepwatch.store.rows import ENVIRONMENT, FORWARD, OTHER, ROLLOUT, VALIDATION


class StackRole(NamedTuple):
    """The phase of a stack, and the rollout that it is in, known by the way to its loop."""

    phase: int
    rollout: Hashable = None
    has_environment: bool = False


class HookedRollouts:
    """Around an environment that has hooks. All the time before its step was recorded as acting."""

    def __init__(self, samples: Samples, statements: Statements) -> None:
        self._statements = statements
        self._acting_lines = _acting_lines(samples)
        self._training = samples.functions(samples.where(is_training))

    def role(self, stack: Stack, phase: int) -> StackRole | None:
        frames = stack.outside_model.frames
        for depth, frame in reversed(list(enumerate(frames))):
            if (lines := self._acting_lines.get(frame.function)) is None:
                continue
            if phase in (FORWARD, VALIDATION) and frame.function in self._training:
                return None
            if phase != ENVIRONMENT:
                phase = ROLLOUT if frame.line in lines or stack.in_model else OTHER
            place = self._statements.place_of(frame)
            loops = place.flow.loops_around(place.at)[:1] if place else []
            return StackRole(
                phase, (frame.function, *loops, *(x[:2] for x in frames[:depth])), True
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
                rollout = call.flow, *call.flow.loops_around(call.at)[:1], *path[:depth]
                return StackRole(phase, rollout, closed.has_environment)
        functions = () if stack.in_model else (frame.function for frame in stack.own)
        if any(x in self._simulators or _class_of(x) in self._classes for x in functions):
            return StackRole(ENVIRONMENT)
        return None


def _class_of(function: Function) -> tuple[str, str] | None:
    name = function.qualified_name.rpartition(".")[0]
    is_a_method = name and not name.endswith("<locals>") and function.name != "__init__"
    return (function.file, name) if is_a_method else None


def _acting_lines(samples: Samples) -> dict[Function, set[int]]:
    """In each function that calls both: the lines from the model's call to the environment's."""
    stepping: defaultdict[Function, set[int]] = defaultdict(set)
    for stack in samples.seconds_by(lambda stack: stack, samples.in_phases(ENVIRONMENT)):
        last = max((at for at, x in enumerate(stack.frames) if is_environments(x)), default=0)
        for frame in stack.frames[:last]:
            stepping[frame.function].add(frame.line)
    lines: defaultdict[Function, set[int]] = defaultdict(set)
    acting = samples.in_phases(ROLLOUT) & samples.where(lambda stack: stack.in_model)
    for stack in samples.seconds_by(lambda stack: stack, acting):
        for function, line, *_ in reversed(stack.outside_model.frames):
            if function in stepping and line not in stepping[function]:
                until = min((each for each in stepping[function] if each > line), default=line + 1)
                lines[function] |= set(range(line, until))
                break
    return dict(lines)
