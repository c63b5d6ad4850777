"""Our background threads, kept out of the script's way."""

import _thread
import os
import signal
from collections.abc import Callable

from stepwatch.record import faults

own_threads: set[int] = set()  # their idents

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=own_threads.clear)


def start_thread(work: Callable[[], None], part: str, on_fault: Callable[[], object] = int) -> bool:
    """Return False if no thread can be had, as while the interpreter shuts down.

    The thread is unknown to `threading`, since scripts join every thread that they find there.
    """

    def run() -> None:
        own_threads.add(_thread.get_ident())
        if hasattr(signal, "pthread_sigmask"):
            # The script's signals must interrupt the script's threads.
            crashes = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - crashes)
        try:
            work()
        except Exception as error:
            on_fault()
            faults.report(part, error)
        finally:
            own_threads.discard(_thread.get_ident())

    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:
        return False
    return True
