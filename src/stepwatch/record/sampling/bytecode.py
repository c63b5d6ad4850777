"""Reads the expression that an instruction ends, backwards from that instruction.

It runs under the script's GIL, where disassembling a whole function would take milliseconds.
"""

import dis
import sys
from types import CodeType
from typing import NamedTuple

_VERSION = sys.version_info[:2]
_CACHE = 0  # the opcode of the filler after an instruction
_MAX_LENGTH = 200  # instructions in one call's arguments, which bounds the time under the GIL
# How far each instruction's argument is shifted, to make room for a flag.
_GLOBALS = {"LOAD_GLOBAL": int(_VERSION >= (3, 11)), "LOAD_NAME": 0}
_ATTRIBUTES = {"LOAD_ATTR": int(_VERSION >= (3, 12)), "LOAD_METHOD": 0, "LOAD_SUPER_ATTR": 2}
# The values that lie above a call's arguments.
_CALLS = {"CALL": 0, "CALL_METHOD": 0, "CALL_FUNCTION": 0, "CALL_KW": 1, "CALL_FUNCTION_KW": 1}
_SUBSCRIPTS = {"BINARY_SUBSCR": 1, "STORE_SUBSCR": 1, "BINARY_SLICE": 2, "STORE_SLICE": 2}
_SYMBOLS = [symbol for _, symbol in getattr(dis, "_nb_ops", ())]
_OLD_SYMBOLS = {  # Python 3.10 has an instruction for each
    f"{kind}_{name}": symbol + "=" * (kind == "INPLACE")
    for kind in ("BINARY", "INPLACE")
    for name, symbol in {
        "ADD": "+",
        "SUBTRACT": "-",
        "MULTIPLY": "*",
        "MATRIX_MULTIPLY": "@",
        "POWER": "**",
        "TRUE_DIVIDE": "/",
        "FLOOR_DIVIDE": "//",
        "MODULO": "%",
        "AND": "&",
        "OR": "|",
        "XOR": "^",
        "LSHIFT": "<<",
        "RSHIFT": ">>",
    }.items()
}
_COMPARISON_SHIFT = 5 if _VERSION >= (3, 13) else 4 if _VERSION == (3, 12) else 0
# Read in a straight line, a conditional gives both of its values, and a loop ends one short.
_CORRECTIONS = {"JUMP_FORWARD": -1, "END_FOR": 1}
# No expression ends with one of these, so what follows it is only a branch of one.
_BRANCHING = ("JUMP", "POP_JUMP", "POP_TOP", "NOT_TAKEN")
_PADDING = ("PUSH_NULL", "PRECALL", "NOP")


class Operation(NamedTuple):
    """What an instruction does. `np.linalg.norm(x)` has the name "norm" and the root "np"."""

    name: str  # "norm" for a call, "iloc[]" for a subscript, ".grad" for an attribute, or "@"
    roots: tuple[str, ...]  # the global that each operand starts with, or ""


def operation_at(code: CodeType, offset: int) -> Operation | None:
    """The call, subscript, attribute load or operator at an offset, or None for anything else."""
    reader = _ExpressionReader(code, offset)
    if (slots := reader.argument_slots()) is not None:
        name = reader.name() if reader.skip(slots) else ""
        return Operation(name, (reader.root(),)) if name else None
    if slots := reader.subscript_slots():
        if not reader.skip(slots):
            return Operation("[]", ())
        return Operation(f"{reader.name()}[]", (reader.root(),))
    if reader.opname in _ATTRIBUTES:
        return Operation(f".{reader.name()}", (reader.root(),))
    if not (symbol := reader.symbol()):
        return None
    right = _ExpressionReader(code, offset)
    right.back()
    return Operation(symbol, (reader.root() if reader.skip(1) else "", right.root()))


class _ExpressionReader:
    """A cursor over bytecode, which starts at one instruction and only moves backwards."""

    def __init__(self, code: CodeType, offset: int) -> None:
        self._bytes, self._names = code.co_code, code.co_names
        # A frame may point at its instruction's prefix, or into its cache.
        at = min(offset & ~1, len(self._bytes) - 2)
        while 0 <= at < len(self._bytes) - 2 and self._bytes[at] == dis.EXTENDED_ARG:
            at += 2
        self._at = at + 2
        self.back()

    def back(self) -> None:
        data, at = self._bytes, self._at - 2
        while at >= 0 and data[at] == _CACHE:
            at -= 2
        if at < 0:
            self._at, self._opcode, self.opname, self._argument = 0, _CACHE, "", 0
            return
        self._opcode, self._argument, shift = data[at], data[at + 1], 8
        while at and data[at - 2] == dis.EXTENDED_ARG:
            at -= 2
            self._argument |= data[at + 1] << shift
            shift += 8
        self._at, self.opname = at, dis.opname[self._opcode]

    def skip(self, slots: int) -> bool:
        """Go back over that many values, to the end of the one below them."""
        self.back()
        while self.opname in _PADDING and (not slots or self.opname == "PRECALL"):
            self.back()
        for _ in range(_MAX_LENGTH):
            if slots <= 0 and not self.opname.startswith(_BRANCHING):
                while self.opname in _PADDING:
                    self.back()
                return slots == 0
            if not self.opname or self.opname.startswith("RETURN"):
                break  # the compiler has given each branch its own copy of the rest
            argument = self._argument if self._opcode >= dis.HAVE_ARGUMENT else None
            slots -= dis.stack_effect(self._opcode, argument, jump=False)
            slots -= _CORRECTIONS.get(self.opname, 0)
            self.back()
        return False

    def argument_slots(self) -> int | None:
        if self.opname == "CALL_FUNCTION_EX":
            return 2 if _VERSION >= (3, 14) else 1 + (self._argument & 1)
        if self.opname == "PRECALL":  # which makes the call itself, once it is specialised
            return self._argument
        return self._argument + _CALLS[self.opname] if self.opname in _CALLS else None

    def subscript_slots(self) -> int:
        return _SUBSCRIPTS.get(self.opname, int(self.symbol() == "[]"))

    def symbol(self) -> str:
        if self.opname == "BINARY_OP":
            return _SYMBOLS[self._argument] if self._argument < len(_SYMBOLS) else ""
        if self.opname == "COMPARE_OP":
            return dis.cmp_op[(self._argument >> _COMPARISON_SHIFT) % len(dis.cmp_op)]
        return _OLD_SYMBOLS.get(self.opname, "")

    def name(self) -> str:
        shift = _ATTRIBUTES.get(self.opname, _GLOBALS.get(self.opname))
        return "" if shift is None else self._names[self._argument >> shift]

    def root(self) -> str:
        """Go back through a chain such as `a.b(x)[i].c`."""
        while self.opname not in _GLOBALS:
            slots = self.argument_slots()
            if slots is None:
                slots = self.subscript_slots()
                if not slots and self.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                    return ""
            if not self.skip(slots):
                return ""
        return self.name()
