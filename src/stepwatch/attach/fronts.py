"""Python functions in front of the hooks that every step passes, for Dynamo to trace.

Hooks in C cost a step less, so the fronts go up only when something is first compiled.
"""

import sys
from collections.abc import Callable

from stepwatch.attach import versions
from stepwatch.attach.patches import Patches
from stepwatch.record.core import CORE_NAME

_waiting: list[Callable[[], object]] = []


def before_compiling(patches: Patches, put_up: Callable[[], object]) -> None:
    """Call `put_up` before Dynamo traces anything, or now if that can't be foreseen."""
    converter = sys.modules.get("torch._dynamo.convert_frame")
    has_compiled = converter and getattr(converter, "FRAME_COUNTER", True)
    if has_compiled or CORE_NAME != "c" or not versions.knows_torch():
        put_up()
    else:
        _waiting.append(put_up)
        patches.on_undo(_waiting.clear)


def put_up_all() -> None:
    while _waiting:
        _waiting.pop()()
