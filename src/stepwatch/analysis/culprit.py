"""Finds the user's function that holds most of some samples, and says so in words."""

from collections.abc import Callable
from typing import NamedTuple

from stepwatch.analysis.loop import Mask
from stepwatch.analysis.naming import named
from stepwatch.analysis.report import Where
from stepwatch.analysis.samples import Samples, totals_of
from stepwatch.analysis.stacks import Frame, Stack

_ENOUGH = 0.45  # of the time, for one function to be named and not its caller


class Culprit(NamedTuple):
    frame: Frame  # at its hottest line
    share: float  # of the samples

    @property
    def where(self) -> Where:
        return self.frame.where

    def __str__(self) -> str:
        return named(self.frame.function, self.frame.line)


def where_of(culprit: Culprit | None) -> Where | None:
    return culprit.where if culprit else None


def find_culprit(
    samples: Samples, mask: Mask, cut: Callable[[Stack], Stack | None] = lambda stack: stack
) -> Culprit | None:
    """The innermost function that holds about half the time or more, with what it calls.

    `cut` gives the part of each stack to look in.
    """
    by_stack = samples.seconds_by(lambda stack: stack, mask)
    total_s = sum(by_stack.values())
    paths = [(part.own, s) for stack, s in by_stack.items() if (part := cut(stack)) and part.own]
    own_s = sum(seconds for _, seconds in paths)
    if not paths or own_s < 0.3 * total_s:
        return None

    innermost = totals_of([(path[-1].function, seconds) for path, seconds in paths])
    function = next(iter(innermost))
    if innermost[function] < _ENOUGH * own_s:
        inclusive = totals_of([(x, s) for path, s in paths for x in {y.function for y in path}])
        depths = {x.function: depth for path, _ in paths for depth, x in enumerate(path)}
        holding = [x for x, seconds in inclusive.items() if seconds >= _ENOUGH * own_s]
        function = max(holding, key=lambda each: depths[each], default=function)

    frames = [
        (next(x for x in reversed(path) if x.function == function)._replace(callee=""), seconds)
        for path, seconds in paths
        if any(x.function == function for x in path)
    ]
    by_line = totals_of(frames)
    return Culprit(next(iter(by_line)), sum(by_line.values()) / total_s)


def main_callee(samples: Samples, mask: Mask) -> str | None:
    """The library function that the user's code mostly waits on, if there is one."""

    def callee(stack: Stack) -> str | None:
        if stack.below_own:
            function = stack.below_own[0].function
            is_telling = function.package != "torch" and not function.name.startswith(("<", "_"))
            return f"{function.package}'s {function.name}()" if is_telling else None
        package, _, method = (stack.frames[-1].callee if stack.frames else "").partition(".")
        if package in ("", "__main__", "builtins"):
            return f"{method}()" if method else None
        return f"{package}.{method}()" if package == "time" else f"{package}'s {method}()"

    name, seconds = next(iter(samples.seconds_by(callee, mask).items()), (None, 0.0))
    return name if seconds >= 0.5 * samples.seconds(mask) else None
