"""Has a Python command take this process's place, with a watcher beside it for the report.

The command has the pid, parent, group and terminal that it would have had, so no signal is passed
on. As it ends, `record/native/ending.h` tells the watcher how, and waits until the report is out.
"""

import contextlib
import os
import select
import signal
import socket
import struct
from typing import NoReturn

from stepwatch.launch.final_report import ExitStatus, LaunchedRun
from stepwatch.record.lifecycle.environment import watched_by
from stepwatch.record.native.signals import signals
from stepwatch.store.liveness import is_alive

_MESSAGE, _CREDENTIALS = struct.Struct("ii"), struct.Struct("iII")
_POLL_S = 0.2  # where the kernel can't tell us of a process's end
_EXIT_CODE_FIELD = 49  # in /proc/PID/stat, counted from the field after the program's name
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT, _PIDFD_INFO = 0xC040FF0B, 8, struct.Struct("Q52xi")


def open_listener() -> socket.socket | None:
    """The socket on which a watcher hears of the command's end, or None if there can be none."""
    # A container ends with its first process, and that would adopt the watcher as a child.
    if "report_to" in vars(signals) and os.getpid() != 1:
        with contextlib.suppress(OSError):
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(f"\0stepwatch-{os.urandom(16).hex()}")
            listener.listen()
            return listener
    return None


def become(command: list[str], variables: dict[str, str]) -> NoReturn:
    """Replace this process with the command."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python has ignored
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, variables)


def become_watched(
    command: list[str], variables: dict[str, str], listener: socket.socket, run: LaunchedRun
) -> NoReturn:
    """Leave a watcher behind, and replace this process with the command."""
    pid, address = os.getpid(), listener.getsockname()
    pidfd = _open_pidfd(pid)
    # Twice, so that the script has no child that it does not know of.
    if not (first := os.fork()):
        try:
            _detach(keep={2, listener.fileno(), pidfd})
            if not os.fork():
                _watch(listener, pidfd, run)
        finally:
            os._exit(0)
    with contextlib.suppress(ChildProcessError):  # SIGCHLD is ignored
        os.waitpid(first, 0)
    try:
        become(command, variables | watched_by(pid, address[1:].decode(), signals.__file__))
    finally:  # nothing ran, so there is nothing to report
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address)


def _open_pidfd(pid: int) -> int | None:
    try:
        return os.pidfd_open(pid)
    except (AttributeError, OSError):
        return None


def _detach(keep: set[int | None]) -> None:
    """Leave the job's session and pipes, so that its signals don't end us, nor we hold it open."""
    os.setsid()
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}:
        signal.signal(number, signal.SIG_IGN)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - keep - {nowhere}:
        os.dup2(nowhere, descriptor)  # not closed, since objects here still hold the number


def _watch(listener: socket.socket, pidfd: int | None, run: LaunchedRun) -> None:
    owner, events = run.launch.owner, select.poll()
    events.register(listener, select.POLLIN)
    if pidfd is not None:
        events.register(pidfd, select.POLLIN)
    while True:
        ready = dict(events.poll(_POLL_S * 1000 if pidfd is None else None))
        if listener.fileno() in ready:
            connection, _ = listener.accept()  # the command waits until this is closed
            if _sender(connection) == owner.pid:
                if message := connection.recv(_MESSAGE.size):
                    run.close(ExitStatus(*_MESSAGE.unpack(message)))
                return
            connection.close()
        elif ready or not is_alive(owner):
            run.close(_found_by_the_kernel(owner.pid, pidfd))
            return


def _sender(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[0])


def _found_by_the_kernel(pid: int, pidfd: int | None) -> ExitStatus | None:
    """The exit status of a command that did not tell us, as after a crash.

    Until the parent has waited for it, /proc has the status. From Linux 6.15, the pidfd has it
    then.
    """
    import fcntl  # which Windows lacks

    with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
        if fields[0] == b"Z":
            return ExitStatus(os.waitstatus_to_exitcode(int(fields[_EXIT_CODE_FIELD])))
    with contextlib.suppress(OSError):
        if pidfd is not None:
            answer = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
            known, status = _PIDFD_INFO.unpack(answer)
            if known & _PIDFD_INFO_EXIT:
                return ExitStatus(os.waitstatus_to_exitcode(status))
    return None
