"""Finds in the user's bytecode the statement that adds to a holder, or that sets an attribute."""

import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from stepwatch.record.memory import references
from stepwatch.record.memory.walk import NamedObject
from stepwatch.record.places import place_in
from stepwatch.record.sampling.code_facts import line_at
from stepwatch.store.model_records import SourceLine
from stepwatch.system.attributes import stored

_ADDING = frozenset(
    {"append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault"}
    | {"put", "put_nowait", "push", "write", "log", "store", "record"}
)
_JOINING = frozenset(
    {"cat", "concat", "concatenate", "append", "vstack", "hstack", "stack", "r_", "heappush"}
)
_REMOVING = frozenset({"pop", "popleft", "popitem", "heappop", "heappushpop", "heapreplace"})
_NO_USE = frozenset({"to", "cuda", "cpu", "train", "eval", "compute", "reset", "parameters"})
_ENDINGS = ("STORE_", "POP_TOP", "POP_JUMP", "RETURN", "DELETE_")
_VARIABLES = ("FAST", "NAME", "GLOBAL", "DEREF", "ATTR", "METHOD")
_SYMBOLS = ("+", "+=", "BINARY_ADD", "INPLACE_ADD", "|", "|=")
_LESS_THAN = ("<", "<=", "<)", "<=)")  # from Python 3.13 it is written "bool(<)"
_MAX_CODE_BYTES = 40_000  # of a function, which take 20 ms to read
_MAX_FUNCTIONS = 40  # that are read in one search
# How surely a statement is the one that makes a holder grow.
_CALLS_IT, _ASSIGNS_TO_IT, _ADDS_TO_IT = 1, 2, 3


class StatementFacts(NamedTuple):
    """What one statement does, in the order of its instructions."""

    code: CodeType
    loads: list[tuple[str, int]]  # names, with their offsets
    depths: list[int]  # of the stack, after each of those
    stores: tuple[str, ...]
    ending: str
    offset: int  # of its last instruction
    operators: set[str]
    constants: set[str]
    is_in_loop: bool
    skips_to: int  # where a test goes on if it fails, or 0

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.loads]


class Addition(NamedTuple):
    """The statement that makes a holder grow."""

    place: SourceLine
    joins: bool  # it makes a new value of the old one and more
    is_capped: bool  # its function looks at the holder's length, and stops adding or takes out


class Source:
    """The user's functions, as far as their modules, classes and frames show them."""

    def __init__(self, frames: list[FrameType], modules: list[dict[str, Any]]) -> None:
        self._frames, self._modules = frames, modules
        self._statements: dict[int, list[StatementFacts]] = {}

    @functools.cached_property
    def _codes(self) -> list[CodeType]:
        found = [each.f_code for each in self._frames if references.is_own_module(each.f_globals)]
        for names in self._modules:
            for value in names.copy().values():
                is_class = issubclass(type(value), type)
                found += _methods(value) if is_class else _own_code(value)
        return list({id(x): x for each in found for x in _with_inner(each)}.values())

    def adding_to(self, holder: NamedObject) -> Addition | None:
        """Where the user's code does not name the holder, a call of what has it stands in."""
        chain = [each for each in holder.chain() if each.link != "item"]
        key = holder.name[2:-2] if holder.link == "item" else None
        for depth in reversed(range(len(chain))):
            place, before = chain[depth], chain[depth - 1].name if depth else None
            least = _ASSIGNS_TO_IT if place is holder and place.length is not None else _CALLS_IT
            ranked = [
                (score, x.code.co_name != "__init__", key in x.constants, x.is_in_loop, name, x)
                for name, scope in self._names_of(place, before)
                for x in self._naming(name, scope, before)
                if (score := _score(x, name)) >= least
            ]
            if ranked:
                *_, name, best = max(ranked, key=lambda each: each[:4])
                line = line_at(best.code, dict(best.loads).get(name, best.offset))
                is_capped = _is_capped(self._statements[id(best.code)], name, best)
                return Addition(_place(best.code, line, self._codes), _joins(best, name), is_capped)
        return None

    def setting(self, owner: object, name: str) -> SourceLine | None:
        """The last statement that sets an object's attribute, in its own class if one does."""
        for codes in (_methods(type(owner)), self._codes):
            for code in codes:
                found = [x for x in self._read(code, name) if x.ending == "STORE_ATTR"]
                if found := [each for each in found if name in each.stores]:
                    return place_in(code, line_at(code, found[-1].offset))
        return None

    def _names_of(self, place: NamedObject, before: str | None) -> Iterator[tuple[str, Any]]:
        """Its own and its aliases, and the parameters of the functions that it is passed to."""
        functions = {each.co_name: each for each in self._codes}
        for name, scope in [(place.name, place.scope), *place.aliases]:
            for statement in self._naming(name, scope, before):
                depths = dict(zip(statement.names, statement.depths, strict=True))
                for called in depths.keys() & functions.keys() if name in depths else ():
                    code, at = functions[called], depths[name] - depths[called] - 1
                    parameters = [x for x in code.co_varnames[: code.co_argcount] if x != "self"]
                    yield from ((each, code) for each in parameters[at : at + 1] if at >= 0)
            yield name, scope

    def _naming(self, name: str, scope: Any, before: str | None) -> Iterator[StatementFacts]:
        if type(scope) is FunctionType:  # a variable of its closure, or a default argument
            scope = scope.__code__
        if type(scope) is CodeType:
            is_own = any(each is scope for each in self._codes)
            codes = list(_with_inner(scope)) * is_own
        elif type(scope) is dict:
            codes = [x for x in self._codes if name in x.co_names]
        else:
            kind = scope if issubclass(type(scope), type) else type(scope)
            own = [x for code in _methods(kind) for x in _with_inner(code)]
            yield from (x for code in own for x in self._read(code, name))
            # Elsewhere, another class's attribute may have the same name.
            others = (x for code in self._codes if code not in own for x in self._read(code, name))
            yield from (x for x in others if before in x.names or _is_on_another(x, name, own))
            return
        yield from (x for code in codes for x in self._read(code, name))

    def _read(self, code: CodeType, name: str) -> list[StatementFacts]:
        names = (*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars)
        if name not in names or len(code.co_code) > _MAX_CODE_BYTES:
            return []
        if id(code) not in self._statements and len(self._statements) < _MAX_FUNCTIONS:
            self._statements[id(code)] = list(statements_of(code))
        return [x for x in self._statements.get(id(code), ()) if name in (*x.names, *x.stores)]


def _is_on_another(statement: StatementFacts, name: str, methods: list[CodeType]) -> bool:
    """Whether it uses the attribute of an object other than `self`, which may be the user's."""
    names = statement.names
    return bool(methods) and name in names[1:] and names[names.index(name, 1) - 1] != "self"


def _place(code: CodeType, line: int, codes: list[CodeType]) -> SourceLine:
    """A comprehension counts as the function that it is in."""
    if code.co_name.endswith(("comp>", "<genexpr>")):
        code = next((x for x in codes if any(each is code for each in x.co_consts)), code)
    return place_in(code, line)


def _own_code(value: object) -> list[CodeType]:
    if type(value) in (staticmethod, classmethod):
        value = value.__func__  # type: ignore[attr-defined]
    inner = stored(value).get("__wrapped__")  # as under `@torch.no_grad()` or `@lru_cache`
    value = inner if type(inner) is FunctionType else value
    is_own = type(value) is FunctionType and references.is_own_module(value.__globals__)
    return [value.__code__] if is_own else []  # type: ignore[attr-defined]


def _methods(kind: type) -> list[CodeType]:
    bases = filter(references.is_own_class, references.bases_of(kind))
    return [x for base in bases for v in references.names_in(base).values() for x in _own_code(v)]


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if type(each) is CodeType:
            yield from _with_inner(each)


def statements_of(code: CodeType) -> Iterator[StatementFacts]:
    instructions = list(dis.get_instructions(code))
    jumps = [x for x in instructions if x.opcode in (*dis.hasjrel, *dis.hasjabs)]
    loops = [(x.argval, x.offset) for x in jumps if x.argval < x.offset]
    loads: list[tuple[str, int]] = []
    depths: list[int] = []
    operators, constants, depth = set[str](), set[str](), 0
    for each in instructions:
        name, value = each.opname, each.argval
        # From Python 3.13, one instruction may load or store two variables.
        verbs = [x for x in name.split("_") if x in ("LOAD", "STORE")]
        is_named = any(x in _VARIABLES for x in name.split("_")) and verbs
        named = list(zip(verbs, value if verbs[1:] else [value], strict=False)) if is_named else []
        depth += dis.stack_effect(each.opcode, each.arg, jump=False)
        # A condition inside an expression leaves the values before it on the stack.
        if name.startswith(_ENDINGS) and not (depth > 0 and name.startswith("POP_JUMP")):
            stores = tuple(x for verb, x in named if verb == "STORE")
            is_in_loop = any(start <= each.offset <= end for start, end in loops)
            # A test at the end of a loop's body may jump back.
            skips_to = name.startswith("POP_JUMP") and (
                value if value > each.offset else len(code.co_code)
            )
            yield StatementFacts(
                code,
                loads,
                depths,
                stores,
                name,
                each.offset,
                operators,
                constants,
                is_in_loop,
                skips_to,
            )
            loads, depths, operators, constants, depth = [], [], set(), set(), 0
        loads += [(x, each.offset) for verb, x in named if verb == "LOAD"]
        depths += range(depth - (len(loads) - len(depths)) + 1, depth + 1)
        if name == "PUSH_NULL" and depths and sys.version_info >= (3, 13):  # after the function
            depths[-1] += 1
        if name.startswith(("BINARY_", "INPLACE_", "COMPARE_", "CALL")):
            operators |= {name.partition("_")[0], name, each.argrepr.removeprefix("bool(")}
        elif name == "LOAD_CONST" and type(value) is str:
            constants.add(value)


def _score(statement: StatementFacts, name: str) -> int:
    names = statement.names
    if name not in names:
        return 0
    after = names[names.index(name) + 1 :]
    is_indexed = not statement.operators.isdisjoint({"BINARY_SUBSCR", "[]"}) or "get" in after[:1]
    is_a_call = statement.ending == "POP_TOP"
    if name in statement.stores:
        return _ADDS_TO_IT if _joins(statement, name) else _CALLS_IT
    if not _ADDING.isdisjoint(after if is_indexed and is_a_call else after[:1]):
        return _ADDS_TO_IT
    if statement.ending == "STORE_SUBSCR" and _is_target(statement, name):
        return _ASSIGNS_TO_IT
    if is_a_call and _NO_USE.isdisjoint(after[:1]) and "print" not in names:
        return _ASSIGNS_TO_IT if not _JOINING.isdisjoint(names) else _CALLS_IT
    return _CALLS_IT * (names[0] in (name, "self") and "CALL" in statement.operators)


def _is_target(statement: StatementFacts, name: str) -> bool:
    """In `holder[key] = value` the holder is loaded after the value, and in `+=` before it."""
    names = statement.names
    is_in_place = not statement.operators.isdisjoint({"+=", "INPLACE"})
    return name in (names[:2] if is_in_place else names[-4:])


def _joins(statement: StatementFacts, name: str) -> bool:
    is_joined = not (
        _JOINING.isdisjoint(statement.names) and statement.operators.isdisjoint(_SYMBOLS)
    )
    is_rebound = name in statement.stores or statement.ending == "STORE_SUBSCR"
    return is_joined and is_rebound and name in statement.names


def _is_capped(statements: list[StatementFacts], name: str, adding: StatementFacts) -> bool:
    """Whether it adds only while there is room, or takes out once there is none."""

    def tests_around(inner: StatementFacts) -> list[StatementFacts]:
        tests = (each for each in statements if "COMPARE" in each.operators)
        return [each for each in tests if each.offset < inner.offset < each.skips_to]

    def is_on_its_length(test: StatementFacts) -> bool:
        return "len" in test.names and name in test.names

    using = [each for each in statements if name in each.names and each is not adding]
    overwriting = [x for x in using if x.ending == "STORE_SUBSCR" and adding.ending == "POP_TOP"]
    below = (x for x in tests_around(adding) if not x.operators.isdisjoint(_LESS_THAN))
    taking_out = (
        each
        for each in using
        if each.ending == "DELETE_SUBSCR"
        or not _REMOVING.isdisjoint(each.names)
        or (name in each.stores and not _joins(each, name))
    )
    stops = any(
        is_on_its_length(test) or any(x.offset > test.skips_to for x in overwriting)
        for test in below
    )
    return stops or any(
        is_on_its_length(test) for each in taking_out for test in tests_around(each)
    )
