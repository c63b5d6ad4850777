"""Teaches Dynamo to leave stepwatch out, so that compiled graphs are the same with and without it.

This holds whether or not anything records, since scripts keep their spans. It adds rules for
our own functions and changes none of torch's, so there is nothing to undo.
"""

import contextlib
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

from stepwatch.record import faults, uncompiled
from stepwatch.record.core import core
from stepwatch.record.sources import iterate
from stepwatch.record.spans import ProfiledSpan, Span, SyncSpan


def teach(dynamo: ModuleType) -> None:
    for lesson in (_skip_our_frames, _substitute_our_functions, _ignore_span_objects):
        with faults.contained(f"a rule for torch.compile ({lesson.__name__.strip('_')})"):
            lesson(dynamo)


def _skip_our_frames(dynamo: ModuleType) -> None:
    frames = sys.modules["torch"]._C._dynamo.eval_frame

    def exempt(code: CodeType, callees_too: bool) -> None:
        if callees_too and hasattr(frames, "set_code_exec_strategy"):
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
        else:
            dynamo.eval_frame.skip_code(code)

    uncompiled.exempt_with(exempt)


def _substitute_our_functions(dynamo: ModuleType) -> None:
    optimizers = vars(sys.modules["torch.optim"]).values()
    breaks_its_own_graph = tuple(
        optimizer
        for optimizer in optimizers
        if isinstance(optimizer, type) and "_use_grad" in _wrapper_names(optimizer)
    )
    graph_break = dynamo.graph_break

    def no_span(*args: Any, **kwargs: Any) -> Any:
        return contextlib.nullcontext()

    def same_source(source: Any) -> Any:
        return source

    def optimizer_hook(optimizer: object, args: object, kwargs: object) -> None:
        # A break has the real hook run, and changes nothing where torch breaks in any case.
        if type(optimizer) in breaks_its_own_graph:
            graph_break()

    for function, substitute in (
        (core.span, no_span),
        (iterate, same_source),
        (core.before_optimizer, optimizer_hook),
        (core.after_optimizer, optimizer_hook),
    ):
        dynamo.substitute_in_graph(function, skip_signature_check=True)(substitute)


def _wrapper_names(optimizer: type) -> Iterator[str]:
    step = getattr(optimizer, "step", None)
    while code := getattr(step, "__code__", None):
        yield code.co_name
        step = getattr(step, "__wrapped__", None)


def _ignore_span_objects(dynamo: ModuleType) -> None:
    """For spans made outside the compiled code, such as `self.timer = stepwatch.span(...)`."""
    variables = sys.modules["torch._dynamo.variables.ctx_manager"]
    builder = sys.modules["torch._dynamo.variables.builder"].VariableBuilder

    def null_context(building: Any, span: Span) -> Any:
        building.install_guards(dynamo.guards.GuardBuilder.TYPE_MATCH)
        return variables.NullContextVariable(source=building.source)

    builder._type_dispatch().update(dict.fromkeys((Span, SyncSpan, ProfiledSpan), null_context))
