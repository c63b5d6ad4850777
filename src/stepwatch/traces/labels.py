"""What an event is, by its category and name."""

import re

from stepwatch.store.trace_names import MODULE_PATH
from stepwatch.traces.columns import Kind, Label

STEP = re.compile(r"ProfilerStep#(\d{1,18})")

_KINDS = {
    "": Kind.OPERATOR,
    "cpu_op": Kind.OPERATOR,
    "operator": Kind.OPERATOR,
    "user_annotation": Kind.ANNOTATION,
    "runtime": Kind.RUNTIME,
    "python_function": Kind.FRAME,
    "kernel": Kind.KERNEL,
    "gpu_memcpy": Kind.COPY,
    "memcpy": Kind.COPY,
    "gpu_memset": Kind.MEMSET,
    "memset": Kind.MEMSET,
    "gpu_user_annotation": Kind.IGNORED,
    "cuda_sync": Kind.IGNORED,
    "cuda_event": Kind.IGNORED,
    "overhead": Kind.IGNORED,
    "trace": Kind.IGNORED,
    "cpu_instant_event": Kind.INSTANT,
}
# torch's tables leave these out too.
_BOOKKEEPING = re.compile(r"profiler::_record_function_\w+|aten::(is_leaf|output_nr|_version)")
# Until 2022, annotations had the category of operators.
_OLD_ANNOTATION = re.compile(r"ProfilerStep#\d|Optimizer\.\w+#|enumerate\(Data|(nccl|gloo):\w")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>$")


def label_of(category: str, name: str) -> Label:
    kind = _KINDS.get(category.lower(), Kind.UNKNOWN)
    if category.endswith(("_runtime", "_driver")):
        kind = Kind.RUNTIME
    if kind in (Kind.OPERATOR, Kind.UNKNOWN) and _OLD_ANNOTATION.match(name):
        kind = Kind.ANNOTATION
    elif kind == Kind.OPERATOR and _BOOKKEEPING.fullmatch(name):
        kind = Kind.IGNORED
    elif kind == Kind.ANNOTATION and name.startswith(MODULE_PATH):
        kind = Kind.FRAME
    elif kind == Kind.FRAME:
        name = _ADDRESS.sub(">", name)
    return Label(kind, name, category)
