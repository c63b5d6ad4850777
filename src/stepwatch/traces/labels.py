"""Tells an event's kind from its category and name, in every spelling since 2021."""

import re

from stepwatch.store.trace_names import MODULE_PATH
from stepwatch.traces.columns import EventKind, Label

STEP = re.compile(r"ProfilerStep#(\d{1,18})")

_KINDS = {
    "": EventKind.OPERATOR,
    "cpu_op": EventKind.OPERATOR,
    "operator": EventKind.OPERATOR,
    "user_annotation": EventKind.ANNOTATION,
    "runtime": EventKind.RUNTIME,
    "python_function": EventKind.FRAME,
    "kernel": EventKind.KERNEL,
    "gpu_memcpy": EventKind.COPY,
    "memcpy": EventKind.COPY,
    "gpu_memset": EventKind.MEMSET,
    "memset": EventKind.MEMSET,
    "gpu_user_annotation": EventKind.IGNORED,
    "cuda_sync": EventKind.IGNORED,
    "cuda_event": EventKind.IGNORED,
    "overhead": EventKind.IGNORED,
    "trace": EventKind.IGNORED,
    "cpu_instant_event": EventKind.INSTANT,
}
# torch's tables leave these out too.
_BOOKKEEPING = re.compile(r"profiler::_record_function_\w+|aten::(is_leaf|output_nr|_version)")
# Until 2022, annotations had the category of operators.
_OLD_ANNOTATION = re.compile(r"ProfilerStep#\d|Optimizer\.\w+#|enumerate\(Data|(nccl|gloo):\w")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>$")


def label_of(category: str, name: str) -> Label:
    kind = _KINDS.get(category.lower(), EventKind.UNKNOWN)
    if category.endswith(("_runtime", "_driver")):
        kind = EventKind.RUNTIME
    if kind in (EventKind.OPERATOR, EventKind.UNKNOWN) and _OLD_ANNOTATION.match(name):
        kind = EventKind.ANNOTATION
    elif kind == EventKind.OPERATOR and _BOOKKEEPING.fullmatch(name):
        kind = EventKind.IGNORED
    elif kind == EventKind.ANNOTATION and name.startswith(MODULE_PATH):
        kind = EventKind.FRAME
    elif kind == EventKind.FRAME:
        name = _ADDRESS.sub(">", name)
    return Label(kind, name, category)
