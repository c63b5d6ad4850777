"""Sampled Python call stacks: their frames, and which of those are the user's own."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from stepwatch.analysis.schema.parts import Where
from stepwatch.store.records import Function, Stacks
from stepwatch.store.rows import unpack_rows
from stepwatch.store.samples import NODE

COMPREHENSIONS = frozenset({"<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>"})
_MODULE_CALLS = frozenset({"_wrapped_call_impl", "_call_impl", "compile_wrapper"})
_WAITING = ("threading", "queue", "multiprocessing", "socket", "selectors", "socketserver", "ssl")
# The functions under which each trainer runs its loop.
_TRAINER_LOOPS = {
    "lightning": ("_run_stage",),
    "pytorch_lightning": ("_run_stage",),
    "transformers": ("_inner_training_loop", "evaluation_loop"),
}


class Frame(NamedTuple):
    """One function on a stack, at the line that it had reached."""

    function: Function
    line: int
    callee: str  # what it is in, if that is known. Older runs have it for the innermost frame only
    runs_loop: bool = False  # it is a library's, and that library runs the training loop

    @property
    def is_own(self) -> bool:
        return not self.function.package

    @property
    def counts_as_own(self) -> bool:
        return self.runs_loop or not self.function.package

    @property
    def calls_a_module(self) -> bool:
        return self.function.package == "torch" and self.function.name in _MODULE_CALLS

    @property
    def is_dataloader(self) -> bool:
        return self.is_torch("data/dataloader.py")

    @property
    def where(self) -> Where:
        return Where(self.function.name, self.function.file, self.line)

    def is_torch(self, file_ending: str) -> bool:
        file = self.function.file.replace("\\", "/")
        return self.function.package == "torch" and file.endswith(file_ending)


@dataclass(frozen=True, eq=False)
class Stack:
    """A sampled call stack, and the parts of it that the analysis looks at."""

    frames: tuple[Frame, ...]  # the outermost first

    @property
    def callee(self) -> str:
        """The native call that the innermost frame is in, such as `torch.mm`. Empty if unknown."""
        return self.frames[-1].callee if self.frames else ""

    @cached_property
    def own(self) -> tuple[Frame, ...]:
        """The user's frames, and those of a library that runs the loop.

        A comprehension or lambda counts as the function that it is in.
        """
        frames: list[Frame] = []
        for frame in self.frames:
            function = frame.function
            if not frame.counts_as_own:
                continue
            if frames and _is_written_in(function, frames[-1].function):
                frames[-1] = frames[-1]._replace(line=frame.line, callee=frame.callee)
            else:
                frames.append(frame)
        return tuple(frames)

    @cached_property
    def below_own(self) -> tuple[Frame, ...]:
        """The libraries' frames that the user's innermost one has called."""
        last = max((at for at, x in enumerate(self.frames) if x.counts_as_own), default=-1)
        return self.frames[last + 1 :]

    @property
    def is_in_library_loop(self) -> bool:
        """Whether the library that runs the loop is at work, and has called none of the user's."""
        return bool(self.own) and self.own[-1].runs_loop

    @cached_property
    def outside_model(self) -> "Stack":
        """The stack down to where a module is first called."""
        for at, frame in enumerate(self.frames):
            if frame.calls_a_module:
                return Stack(self.frames[:at])
        return self

    @cached_property
    def in_fetch(self) -> "Stack | None":
        """The stack from where a DataLoader starts to make a batch, if it is making one."""
        for at, frame in enumerate(self.frames):
            if frame.is_torch("_utils/fetch.py"):
                return Stack(self.frames[at:])
        return None

    @cached_property
    def under_trainer(self) -> "Stack":
        """The stack from a trainer's loop on, without the line that calls `fit()` or `train()`."""
        for at, frame in enumerate(self.frames):
            if frame.function.name in _TRAINER_LOOPS.get(frame.function.package, ()):
                return Stack(self.frames[at:])
        return self

    @property
    def is_trainers_own(self) -> bool:
        return self.under_trainer is not self and not self.under_trainer.own

    @property
    def in_model(self) -> bool:
        return self.outside_model is not self

    @property
    def awaits_input(self) -> bool:
        """Whether it is in a queue, a socket or the like, outside the model."""
        return not self.in_model and any(x.function.package in _WAITING for x in self.frames[-1:])

    def has_trait(self, trait: int) -> bool:
        return any(frame.function.traits & trait for frame in self.own)

    @property
    def innermost(self) -> Frame | None:
        """The innermost of the user's own frames, or of all frames if none is theirs."""
        if self.own or not self.frames:
            return self.own[-1] if self.own else None
        leaf = self.frames[-1]
        if len(self.frames) > 1 and _is_written_in(leaf.function, self.frames[-2].function):
            return self.frames[-2]._replace(line=leaf.line)
        return leaf


def _is_written_in(function: Function, caller: Function) -> bool:
    if function.name == "<lambda>":
        return function.qualified_name == f"{caller.qualified_name}.<locals>.<lambda>"
    return function.name in COMPREHENSIONS and function.file == caller.file


class StackTree:
    """A process's stored stacks, as a tree in which each sample points at a node."""

    def __init__(self, additions: list[Stacks]) -> None:
        self._functions = [each for added in additions for each in added.functions]
        self.names = ["", *(name for added in additions for name in added.names)]
        self._nodes = list(unpack_rows(NODE, b"".join(added.nodes for added in additions)))

    def stack(self, node: int) -> Stack:
        frames = []
        while 0 < node <= len(self._nodes):
            parent, function, line, callee = self._nodes[node - 1]
            if parent >= node or function >= len(self._functions) or callee >= len(self.names):
                break  # no release writes this
            frames.append(Frame(self._functions[function], line, self.names[callee]))
            node = parent
        return Stack(tuple(reversed(frames)))
