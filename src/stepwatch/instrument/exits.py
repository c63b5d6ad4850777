"""Has the last records written however the process ends, and changes nothing about how it ends."""

import atexit
import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from stepwatch.instrument.patches import AnyFunction, Patches
from stepwatch.record import faults
from stepwatch.record.native.signals import signals
from stepwatch.record.native.uncompiled import uncompiled_wrapper
from stepwatch.store.liveness import INTERRUPTING
from stepwatch.store.records import Outcome


def outcome_of(error: BaseException | None) -> Outcome:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    succeeded = error is None or (isinstance(error, SystemExit) and error.code in (None, 0))
    return "complete" if succeeded else "failed"


def _call_at_exit(handler: Callable[[], None]) -> Callable[[], None]:
    """Call a handler at exit, and return how to cancel that.

    It comes after the script's own handlers, where the shim has kept a place for it.
    """
    for finder in sys.meta_path:
        if type(finder).__name__ == "StepwatchShim":
            handlers: list[Callable[[], None]] = vars(finder)["stepwatch_at_exit"]
            handlers.append(handler)
            return lambda: handlers.remove(handler)
    atexit.register(handler)
    return lambda: atexit.unregister(handler)


def install(
    patches: Patches,
    finish: Callable[[Outcome], None],
    write: Callable[[], None],
    note_error: Callable[[BaseException | None], None],
) -> None:
    """Have `finish` called at exit and at `os._exit()`, and `write` before `os.exec*()`.

    `note_error` is given the exception, if any, that is about to end the process.
    """
    earlier_error = getattr(sys, "last_value", None)
    is_installed = True

    def at_exit() -> None:
        error = getattr(sys, "last_value", None)
        error = None if error is earlier_error or hasattr(sys, "ps1") else error
        note_error(error)
        finish(outcome_of(error))
        signals.allow_death()
        signals.die_if_due()

    def wrap_exit(original: AnyFunction) -> AnyFunction:
        # How forked workers leave, and signal handlers that are in a hurry.
        @functools.wraps(original)
        def _exit(status: int) -> Any:
            try:
                if is_installed:
                    before_exit(status)
                    finish("failed" if status else "complete")
            finally:
                signals.die_if_due()
                original(status)

        return _exit

    def before_exit(status: object = None, /, *others: object) -> None:
        """Hydra and torch's `spawn` print an exception themselves, and then exit."""
        has_failed = status is not None and (type(status) is not int or status)
        if is_installed and has_failed:
            note_error(sys.exc_info()[1])

    def processes(patches: Patches, module: ModuleType) -> None:
        """multiprocessing prints a child's exception too."""

        def wrap(original: AnyFunction) -> AnyFunction:
            @functools.wraps(original)
            @uncompiled_wrapper
            def run(process: object) -> Any:
                try:
                    return original(process)
                except BaseException as error:
                    faults.hide_this_frame(error)
                    before_exit(1)
                    raise

            return run

        patches.wrap(module.BaseProcess, "run", wrap)

    def before_exec(*args: Any, **kwargs: Any) -> None:
        if is_installed:
            write()

    def wrap_signal(original: AnyFunction) -> AnyFunction:
        # Setting a handler, or restoring the default, removes our watch.
        @functools.wraps(original)
        def set_handler(number: int, handler: Any) -> Any:
            previous = original(number, handler)
            if is_installed and number in INTERRUPTING:
                signals.watch(number, True)
            return previous

        return set_handler

    def uninstall() -> None:
        nonlocal is_installed
        is_installed = False
        for number in INTERRUPTING:
            signals.unwatch(number)
        signals.die_if_due()

    patches.on_undo(_call_at_exit(at_exit))
    patches.on_undo(uninstall)
    patches.wrap(os, "_exit", wrap_exit)[1].__module__ = "os"  # where pickle is to find it
    patches.before(sys, "exit", before_exit)
    patches.after_import("multiprocessing.process", processes)
    for name in ("execv", "execve"):
        patches.before(os, name, before_exec)[1].__module__ = "os"
    # What `signal.signal` calls, so that copies of that are covered and stay the same object.
    patches.wrap(sys.modules["_signal"], "signal", wrap_signal)
    for number in INTERRUPTING:
        signals.watch(number, False)
