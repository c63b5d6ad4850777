"""Finds the user's function that holds most of some samples, and says so in words."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stepwatch.analysis.naming import local_name, named, place_of
from stepwatch.analysis.run.calls import ALL, Call, calls_in, in_words
from stepwatch.analysis.run.loop import Mask
from stepwatch.analysis.run.samples import Samples, totals_of
from stepwatch.analysis.schema.parts import Where
from stepwatch.analysis.stacks import Frame, Stack

_ENOUGH = 0.45  # of the time, for one function to be named and not its caller
_IN_OWN_CODE = 0.3  # of the time. With less under the user's functions, naming one would mislead
_WORTH_NAMING, _MAX_LINES = 0.12, 3  # of the time, for a line beside the hottest


class Culprit(NamedTuple):
    """The user's function that holds most of some samples. Its shares are of all of those."""

    frame: Frame  # at its hottest line
    share: float
    lines: Sequence[tuple[int, float]] = ()  # each with its share, the largest first
    calls: Sequence[Call] = ()
    total_s: float = 0.0  # of those samples

    @property
    def where(self) -> Where:
        return self.frame.where

    @property
    def is_all(self) -> bool:
        return self.share >= ALL

    @property
    def name(self) -> str:
        function = self.frame.function
        return "the top-level code" if function.name == "<module>" else local_name(function)

    @property
    def function_in_its_file(self) -> str:
        """With its line, only if that has all the time."""
        if self.lines and self.lines[0][1] < ALL:
            return f"{self.name} ({os.path.basename(self.frame.function.file)})"
        return str(self)

    @property
    def main_call(self) -> Call | None:
        """The one that holds half of the time, if any does."""
        return next((each for each in self.calls if each.total_s >= self.total_s / 2), None)

    @property
    def on_its_calls(self) -> str:
        """A sentence with a space before it, or nothing."""
        words = in_words(self.calls, self.total_s)
        return f" The time goes to {words}." if words else ""

    @property
    def with_its_share(self) -> str:
        """As in "80% of that is augment (train.py:33)"."""
        share, name = self.share, str(self)
        if self.lines and self.lines[0][1] >= ALL * share:
            share, name = self.lines[0][1], named(self.frame.function, self.frame.line)
        return f"All of that is {name}" if share >= ALL else f"{share:.0%} of that is {name}"

    def __str__(self) -> str:
        """A line that has only a part of the time is given with that part."""
        function = self.frame.function
        if not self.lines or self.lines[0][1] >= ALL:
            return named(function, self.frame.line)
        (line, share), *others = self.lines[:_MAX_LINES]
        parts = [f"{share:.0%} at {place_of(function.file, line)}"]
        parts += [f"{x:.0%} at line {number}" for number, x in others if x >= _WORTH_NAMING]
        return f"{self.name} ({', '.join(parts)})"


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
    parts = [(part, s) for stack, s in by_stack.items() if (part := cut(stack)) and part.own]
    paths = [(part.own, seconds) for part, seconds in parts]
    own_s = sum(seconds for _, seconds in paths)
    if not paths or own_s < _IN_OWN_CODE * total_s:
        return None

    innermost = totals_of([(path[-1].function, seconds) for path, seconds in paths])
    function = next(iter(innermost))
    if innermost[function] < _ENOUGH * own_s:
        inclusive = totals_of([(x, s) for path, s in paths for x in {y.function for y in path}])
        depths = {x.function: depth for path, _ in paths for depth, x in enumerate(path)}
        holding = [x for x, seconds in inclusive.items() if seconds >= _ENOUGH * own_s]
        function = max(holding, key=lambda each: depths[each], default=function)

    under = [(part, s) for part, s in parts if any(x.function == function for x in part.own)]
    by_line = totals_of(
        (next(x.line for x in reversed(part.own) if x.function == function), seconds / total_s)
        for part, seconds in under
    )
    frame = Frame(function, next(iter(by_line)), "")
    return Culprit(frame, sum(by_line.values()), list(by_line.items()), calls_in(under), total_s)
