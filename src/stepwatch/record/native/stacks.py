"""Chooses the C module that reads stacks, or its Python twin where that was not built."""

import threading
from typing import TYPE_CHECKING, Any

from stepwatch.record.native.core import CORE_NAME
from stepwatch.system.attributes import stored
from stepwatch.system.unpatched import getpid

if TYPE_CHECKING:
    from stepwatch.record.native import _stacks as stacks
else:
    try:
        if CORE_NAME != "c":
            raise ImportError
        from stepwatch.record.native import _stacks as stacks
    except ImportError:
        from stepwatch.record.native import stacks_twin as stacks

__all__ = ["known_threads", "stacks"]


def known_threads() -> dict[int, tuple[str, int]]:
    """The name and native id of each thread that `threading` has started, by its ident."""
    # Not `enumerate()`, whose lock a fork could take along.
    active: dict[int, Any] = vars(threading)["_active"]
    threads = {}
    for ident, each in list(active.items()):
        attributes = stored(each)
        # The main thread's is stale after a fork.
        is_main = each is vars(threading)["_main_thread"]
        native_id = getpid() if is_main else attributes.get("_native_id") or 0
        if type(each).__name__ != "_DummyThread":
            threads[ident] = str(attributes.get("_name", "")), native_id
    return threads
