"""Rules that have Dynamo leave stepwatch out, so that graphs are the same with and without it.

This holds whether or not anything records, since scripts keep their spans. The rules concern only
our own functions, so there is nothing to undo. They keep spans in C, which Dynamo can't trace.
Where one can't be applied, spans get a Python wrapper that Dynamo traces to nothing.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

from stepwatch.instrument import versions
from stepwatch.instrument.patches import AnyFunction, Patches, Wrap
from stepwatch.record import faults
from stepwatch.record.native import uncompiled
from stepwatch.record.native.core import core
from stepwatch.record.spans.span import ProfiledSpan, Span, SyncSpan
from stepwatch.record.steps.sources import iterate
from stepwatch.system.package import PACKAGE_FOLDER

_SPAN_TYPES = (Span, SyncSpan, ProfiledSpan)


def install_rules(dynamo: ModuleType) -> None:
    if versions.is_too_old("torch"):
        return
    _apply(_skip_our_frames, dynamo)
    if not _apply(_substitute_our_functions, dynamo):
        _apply(_make_functions_traceable, dynamo)
    if not (versions.knows_torch() and _apply(_ignore_span_objects, dynamo)):
        _apply(_make_span_objects_traceable, dynamo)


def _apply(rule: Callable[[ModuleType], None], dynamo: ModuleType) -> bool:
    with faults.contained(f"a rule for torch.compile ({rule.__name__.strip('_')})"):
        rule(dynamo)
        return True
    return False


def _skip_our_frames(dynamo: ModuleType) -> None:
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    can_skip_callees = hasattr(frames, "set_code_exec_strategy")

    def exempt(code: CodeType, callees_too: bool) -> None:
        if callees_too and can_skip_callees:
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
        else:
            dynamo.eval_frame.skip_code(code)

    def wrap(is_worth_compiling: AnyFunction) -> AnyFunction:
        def has_tensor_in_frame(frame: FrameType) -> Any:
            is_ours = frame.f_code.co_filename.startswith(PACKAGE_FOLDER)
            return not is_ours and is_worth_compiling(frame)

        return has_tensor_in_frame

    uncompiled.exempt_with(exempt)
    if not can_skip_callees and versions.knows_torch():
        Patches().wrap(dynamo.convert_frame, "has_tensor_in_frame", wrap)


def _no_span(*args: Any, **kwargs: Any) -> Any:
    return contextlib.nullcontext()


def _same_source(source: Any) -> Any:
    return source


def _substitute_our_functions(dynamo: ModuleType) -> None:
    if substitute := getattr(sys.modules["torch"].compiler, "substitute_in_graph", None):
        substitute(core.span, skip_signature_check=True)(_no_span)
        substitute(iterate, skip_signature_check=True)(_same_source)
    elif versions.knows_torch():
        null_context = dynamo.variables.ctx_manager.NullContextVariable
        _trace_as(dynamo, core.span, lambda *args, **kwargs: null_context())
        _trace_as(dynamo, iterate, _same_source)
    else:
        _make_functions_traceable(dynamo)


def _trace_as(dynamo: ModuleType, function: AnyFunction, call: AnyFunction) -> None:
    """Have torch 2.4 trace `call` in place of a function. It takes and gives Dynamo's variables."""
    variables, guards = dynamo.variables, dynamo.guards

    def build(building: Any, value: object) -> Any:
        building.install_guards(guards.GuardBuilder.ID_MATCH)
        return variables.LambdaVariable(call, source=building.source)

    variables.builder.VariableBuilder._id_dispatch()[id(function)] = build


def _ignore_span_objects(dynamo: ModuleType) -> None:
    """Have spans that were made outside compiled code, such as `self.timer`, trace to nothing."""
    variable = dynamo.variables.ctx_manager.NullContextVariable
    guard = dynamo.guards.GuardBuilder.TYPE_MATCH

    def null_context(building: Any, span: Span) -> Any:
        building.install_guards(guard)
        return variable(source=building.source)

    rules = dynamo.variables.builder.VariableBuilder._type_dispatch()
    rules.update(dict.fromkeys(_SPAN_TYPES, null_context))


def _when_compiling(substitute: AnyFunction) -> Wrap:
    is_compiling = sys.modules["torch"].compiler.is_dynamo_compiling

    def wrap(original: AnyFunction) -> AnyFunction:
        @functools.wraps(original)
        @uncompiled.uncompiled_wrapper
        def call(*args: Any, **kwargs: Any) -> Any:
            return (substitute if is_compiling() else original)(*args, **kwargs)

        return call

    return wrap


def _make_functions_traceable(dynamo: ModuleType) -> None:
    for name, substitute in (("span", _no_span), ("iterate", _same_source)):
        Patches().wrap_everywhere(sys.modules["stepwatch"], name, _when_compiling(substitute))


def _make_span_objects_traceable(dynamo: ModuleType) -> None:
    for kind in _SPAN_TYPES:
        Patches().wrap(kind, "__enter__", _when_compiling(lambda span: span))
        Patches().wrap(kind, "__exit__", _when_compiling(lambda span, *exception: None))


def optimizer_hooks(torch: ModuleType) -> tuple[AnyFunction, AnyFunction]:
    """The hooks before and after an optimizer's step, in a form that Dynamo can trace."""
    is_compiling = torch.compiler.is_dynamo_compiling
    breaks_its_own_graph = tuple(
        optimizer
        for optimizer in vars(torch.optim).values()
        if isinstance(optimizer, type) and "_use_grad" in _wrapper_names(optimizer)
    )

    def traceable(hook: AnyFunction) -> AnyFunction:
        @uncompiled.uncompiled_wrapper
        def optimizer_hook(optimizer: object, args: object, kwargs: object) -> Any:
            if not is_compiling():
                return hook(optimizer, args, kwargs)
            # A break has the real hook run, and changes nothing where torch breaks in any case.
            if type(optimizer) in breaks_its_own_graph:
                torch._dynamo.graph_break()
            return None

        return optimizer_hook

    return traceable(core.before_optimizer), traceable(core.after_optimizer)


def _wrapper_names(optimizer: type) -> Iterator[str]:
    step = getattr(optimizer, "step", None)
    while code := getattr(step, "__code__", None):
        yield code.co_name
        step = getattr(step, "__wrapped__", None)
