"""How functions, places and ranks are named in text."""

import os

from stepwatch.analysis.schema.parts import HotFunction, HotLine, Where, WorkerFunction, WorkerLine
from stepwatch.store.records import Function
from stepwatch.system.units import listed


def place_of(file: str, line: int) -> str:
    return f"{os.path.basename(file)}:{line}"


def located(each: Where | HotLine | WorkerLine) -> str:
    """A function with its file and line, as in "augment (train.py:33)"."""
    return f"{each.function} ({place_of(each.file, each.line)})"


def in_its_file(each: Where | HotFunction | WorkerFunction) -> str:
    """A function with its file and no line, to stand beside a figure for the whole function."""
    return f"{each.function} ({os.path.basename(each.file)})"


def local_name(function: Function) -> str:
    """A function's name with its class, but without the functions that it is written in."""
    return function.qualified_name.rpartition("<locals>.")[2]


def named(function: Function, line: int) -> str:
    place = place_of(function.file, line)
    if function.name == "<module>":
        return f"the code at {place}"
    return f"{local_name(function)} ({place})"


def named_ranks(numbers: list[int]) -> str:
    return f"rank{'s' * (len(numbers) > 1)} {listed(numbers)}"
