"""Identifies the processes that write a run, to tell one that is running from one that died."""

import os
import signal
import socket

import psutil

from stepwatch.store.records import ProcessId, storable

# Creation times are derived from the boot time, which moves when the clock is adjusted.
_CREATION_TOLERANCE_S = 5.0

INTERRUPTING = (signal.SIGINT, signal.SIGTERM)  # a run that one of these ends has not failed
SIGNAL_EXIT_BASE = 128  # a shell exits with this plus the signal that ended its command


def _place() -> tuple[str, int]:
    try:
        namespace = os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        namespace = 0
    return storable(socket.gethostname()), namespace


def this_process(started_at: float | None = None) -> ProcessId:
    """This process's identity.

    `started_at` stands in where the system cannot be asked, as when no descriptor is free.
    """
    try:
        started_at = psutil.Process().create_time()
    except OSError:
        if started_at is None:
            raise
    return ProcessId(*_place(), os.getpid(), started_at)


def is_alive(process: ProcessId) -> bool | None:
    """Whether a process is running, or None if it is on another machine."""
    if (process.host, process.namespace) != _place():
        return None
    try:
        found = psutil.Process(process.pid)
        same = abs(found.create_time() - process.created_at) < _CREATION_TOLERANCE_S
        return same and found.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except (psutil.Error, ValueError, OverflowError):
        return None
