"""Finds the code behind the addresses in samples, which hold no references."""

import weakref
from collections.abc import Iterator, Mapping
from types import CodeType

from stepwatch.record.native.core import core
from stepwatch.record.native.stacks import stacks
from stepwatch.record.sampling.stack_table import Code

_MAX_SEARCHES = 48  # for one batch of samples. Each can take a millisecond
_MAX_KNOWN = 16384  # code objects, so that generated code can't make memory grow


class SampledCode(Mapping[int, Code]):
    """The code and globals at each address in one batch of samples, unless that was freed."""

    def __init__(self) -> None:
        self._hints: dict[int, tuple[int, int]] = {}
        self._found: dict[int, Code | None] = {}
        # Weak, since Dynamo frees a compiled graph when its code goes.
        self._known: dict[int, weakref.ref[CodeType]] = {}
        self._searches = 0
        self._running: dict[int, Code] = {}
        self._note_running()

    def begin(self, hints: dict[int, tuple[int, int]]) -> None:
        """Begin a batch. `hints` has the ids of each code's function and globals."""
        self._hints, self._searches = hints, 0
        if len(self._known) > _MAX_KNOWN:
            self._known = {}

    def end(self) -> None:
        self._hints, self._found = {}, {}
        core.make_way()
        self._note_running()

    def __iter__(self) -> Iterator[int]:
        return iter(self._hints)

    def __len__(self) -> int:
        return len(self._hints)

    def __getitem__(self, address: int) -> Code:
        if address not in self._found:
            self._found[address] = self._find(address)
        if found := self._found[address]:
            return found
        raise KeyError(address)

    def _note_running(self) -> None:
        """Keep the code that is running. A script's or cell's is freed before its last samples."""
        running: dict[int, Code] = {}
        stacks.read_stacks(running, core.own_threads)
        self._running = {key: x for key, x in running.items() if x[0].co_name == "<module>"}
        for key, (code, _) in running.items():
            if not self._recall(key):
                self._remember(code)

    def _find(self, address: int) -> Code | None:
        if address in self._running:
            return self._running[address]
        function, names_at = self._hints.get(address, (0, 0))
        if not (code := self._recall(address)):
            code = stacks.code_of(function, address) or self._search(names_at, address)
            if not code:
                return None
            self._remember(code)
        names = stacks.globals_at(names_at)
        return None if names is None else (code, names)

    def _search(self, names_at: int, address: int) -> CodeType | None:
        """Look for code that its function does not lead to.

        Python 3.10's frames have no function, a closure may be gone, and Dynamo swaps code.
        """
        self._searches += 1
        if self._searches == 1:
            earlier = self._running
            self._note_running()
            self._running |= earlier
            if code := self._recall(address):
                return code
        return stacks.code_under(names_at, address) if self._searches <= _MAX_SEARCHES else None

    def _recall(self, address: int) -> CodeType | None:
        reference = self._known.get(address)
        return reference() if reference else None

    def _remember(self, code: CodeType) -> None:
        """Keep some code with that of its lambdas and comprehensions, which are short-lived."""
        self._known[id(code)] = weakref.ref(code)
        for constant in code.co_consts:
            if type(constant) is CodeType:
                self._remember(constant)
