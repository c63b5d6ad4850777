"""What code says about itself: whose it is, and what an instruction calls."""

import dis
import json
import math
import sys
import time
import types
import weakref

import numpy as np
import pytest

from stepwatch.record.sampling.code_facts import callee_at, describe_function, line_at
from stepwatch.store.samples import Trait


class Probe:
    """Stands for `x`, and notes what its caller is in whenever it is used."""

    def __init__(self):
        self.seen = []

    def note(self, *_, **__):
        frame = sys._getframe(1)
        self.seen.append(callee_at(frame.f_code, frame.f_lasti, frame.f_globals))
        return self

    __call__ = __getitem__ = __setitem__ = __getattr__ = note
    __matmul__ = __rmul__ = __iadd__ = __lt__ = note


def module(name, probe):
    made = types.ModuleType(name)
    made.mm = made.sort = made.array = made.linalg = made.sleep = probe
    return made


@pytest.mark.parametrize(
    ("source", "callee"),
    [
        ("time.sleep(x)", "time.sleep"),
        ("y = torch.mm(x, x.t())", "torch.mm"),
        ("x.mm(np.sort(x), alpha=math.sqrt(2))", ".mm"),
        ("np.linalg.norm(x.cpu(), axis=1)", "numpy.norm"),
        ("x.mean().item()", ".item"),
        ("show(x.shape)", ".show"),
        ("np.array(sorted([], key=lambda a: -a)).tolist()", "numpy.tolist"),
        ("np.array([a for a in (1, 2) if a]).tolist()", "numpy.tolist"),
        ("torch.mm(x, *(1, 2), **{'out': x})", "torch.mm"),
        ("for _ in (1,): torch.mm(x if flag else 1, flag or 2)", "torch.mm"),
        ("x()", ""),
        ("x.frame.iloc[flag]", ".iloc[]"),
        ("x.rows[flag : flag + 2]", ".rows[]"),
        ("np.array(x)[1:, 0]", "numpy.[]"),
        ("x[flag]", ".[]"),
        ("x.cache[flag] = 1", ".cache[]"),
        ("x.weight.grad", "..grad"),
        ("x @ x", ".@"),
        ("x += 1", ".+="),
        ("x < 1", ".<"),
        ("np.sort(x) @ torch.mm(x)", "torch.@"),
        ("np.sort(x) @ np.sort(x)", "numpy.@"),
        ("np.sort(x) @ x", ".@"),
    ],
)
@pytest.mark.parametrize("names_before", [0, 300])
def test_the_last_operation_on_a_line_is_named(source, callee, names_before):
    probe = Probe()
    names = {"math": math, "show": probe, "np": module("numpy", probe)}
    names |= {name: module(name, probe) for name in ("time", "torch")}
    unused = ", ".join(f"n{at}" for at in range(names_before))
    exec(f"def f(x, flag):\n if not flag: [{unused}]\n {source}", names)
    for _ in range(20):  # by when the interpreter has specialised it
        names["f"](probe, 1)
        assert probe.seen[-1] == callee


def test_an_array_says_what_its_methods_are():
    code = compile("ROWS.sum()", "", "eval")
    call = max(x.offset for x in dis.get_instructions(code) if x.opname.startswith("CALL"))
    assert callee_at(code, call, {"ROWS": np.ones(1)}) == "numpy.sum"


def test_every_offset_of_real_code_can_be_read():
    for function in (json.JSONEncoder.iterencode, dis.findlinestarts, np.allclose.__wrapped__):
        code, line = function.__code__, function.__code__.co_firstlineno
        for start, end, number in code.co_lines():
            line = number or line
            for offset in range(start, end, 2):
                assert line_at(code, offset) == line
                assert isinstance(callee_at(code, offset, function.__globals__), str)
        assert (line_at(code, -1), callee_at(code, -1, {})) == (code.co_firstlineno, "")


def test_none_of_the_scripts_code_runs():
    def trap(*_):
        raise AssertionError("it ran")

    class Meta(type):
        __name__ = __module__ = property(trap)
        __eq__, __hash__ = trap, None

    class Lazy(types.ModuleType):
        __getattribute__ = trap
        __dict__ = property(trap)

    names = {"proxy": Meta("Tensor", (), {"__getattribute__": trap})(), "torch": Lazy("lazy")}
    code = compile("proxy.a(torch.b[0] + proxy)", "script.py", "eval")
    found = {callee_at(code, offset, names) for offset in range(0, len(code.co_code), 2)}
    assert "lazy.b[]" in found and describe_function(code, names).package == ""


def test_no_code_is_kept_alive():
    code = compile("time.sleep(0)", "", "eval")
    kept = weakref.ref(code)
    line_at(code, 4), callee_at(code, 4, {"time": time})
    del code
    assert kept() is None


def test_a_function_is_the_users_own_unless_it_is_installed():
    torch = pytest.importorskip("torch")

    def describe(function):
        return describe_function(function.__code__, function.__globals__)

    def sort_rows(rows):
        yield np.sort(rows)

    functions = (sort_rows, json.dumps, torch.nn.Linear.forward, np.allclose.__wrapped__)
    assert [describe(each).package for each in functions] == ["", "json", "torch", "numpy"]
    seen = describe_function(sort_rows.__code__, {"np": np, "torch": torch})
    assert seen.traits == Trait.GENERATOR | Trait.SEES_TORCH | Trait.NUMPY_ONLY
