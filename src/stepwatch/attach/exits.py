"""Has the last records written however the process ends, and changes nothing about how it ends."""

import atexit
import functools
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from stepwatch.attach.patches import Patches
from stepwatch.record.signals import signals
from stepwatch.store.records import Outcome

WATCHED_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def outcome_of(error: BaseException | None) -> Outcome:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    succeeded = error is None or (isinstance(error, SystemExit) and error.code in (None, 0))
    return "complete" if succeeded else "failed"


def watch_signals(finish: Callable[[Outcome], None]) -> None:
    signals.reset(lambda: finish("interrupted"))
    for number in WATCHED_SIGNALS:
        signals.watch(number)


def install(patches: Patches, finish: Callable[[Outcome], None]) -> None:
    earlier_error = getattr(sys, "last_value", None)
    is_installed = True

    def at_exit() -> None:
        error = getattr(sys, "last_value", None)
        is_interactive = hasattr(sys, "ps1")
        finish(outcome_of(None if error is earlier_error or is_interactive else error))

    def wrap_exit(original: Callable[[int], Any]) -> Callable[[int], Any]:
        # How forked workers leave, and signal handlers that are in a hurry.
        @functools.wraps(original)
        def _exit(status: int) -> Any:
            try:
                if is_installed:
                    finish("failed" if status else "complete")
            finally:
                original(status)

        return _exit

    def wrap_signal(original: Callable[[int, Any], Any]) -> Callable[[int, Any], Any]:
        # Setting a handler, or restoring the default, removes our watch.
        @functools.wraps(original)
        def set_handler(signalnum: int, handler: Any) -> Any:
            previous = original(signalnum, handler)
            if is_installed and signalnum in WATCHED_SIGNALS:
                signals.watch(signalnum)
            return previous

        return set_handler

    def uninstall() -> None:
        nonlocal is_installed
        is_installed = False
        atexit.unregister(at_exit)
        for number in WATCHED_SIGNALS:
            signals.unwatch(number)
        signals.die_if_due()

    atexit.register(at_exit)
    patches.on_undo(uninstall)
    patches.wrap(os, "_exit", wrap_exit)
    patches.wrap(signal, "signal", wrap_signal)
    watch_signals(finish)
