"""Runs a command as a child, with its signals and exit status as they would be without a parent.

This is for what can't tell a watcher of its own end, such as a shell; see watcher.py.
"""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from time import monotonic
from typing import NoReturn

from stepwatch.launch.final_report import ExitStatus
from stepwatch.store.liveness import INTERRUPTING, SIGNAL_EXIT_BASE

_COMMON = ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM")
# All that would end us, other than for a fault of our own.
_FORWARDED = [
    *(
        getattr(signal, f"SIG{name}")
        for name in (*_COMMON, "XCPU", "PWR", "ABRT", "VTALRM", "PROF", "IO", "STKFLT")
        if hasattr(signal, f"SIG{name}")
    ),
    *range(getattr(signal, "SIGRTMIN", 1), getattr(signal, "SIGRTMAX", 0) + 1),
]
_WITNESS_WAIT_S = 0.05  # for its death, since a signal to a whole job reaches processes in turn
_WITNESS_MEMORY_S = 1.0  # a death longer ago than this was of another signal
_PR_SET_PDEATHSIG = 1


class _Witness:
    """An idle child that dies of any signal sent to our whole group, tree or job.

    Ctrl-C and schedulers signal every process. Passing that on would deliver it twice, and a
    second signal often means "stop saving the checkpoint and quit".
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._died_at: float | None = None
        self._start()
        if self._process:
            signal.signal(signal.SIGCHLD, self._note_death)

    def _start(self) -> None:
        if os.name == "posix" and (cat := shutil.which("cat", path=os.defpath)):
            with contextlib.suppress(OSError):
                pipe, prepare = subprocess.PIPE, _forbid_core_dump
                self._process = subprocess.Popen([cat], stdin=pipe, stdout=pipe, preexec_fn=prepare)

    def _note_death(self, number: int, frame: object) -> None:
        if self._process and self._process.poll() is not None:
            self._died_at = self._died_at or monotonic()

    def has_just_died(self) -> bool:
        """Whether the latest signal reached it too. If it is dead, a new one takes its place."""
        output = self._process and self._process.stdout
        if not (output and select.select([output], [], [], _WITNESS_WAIT_S)[0]):
            return False
        is_recent = not self._died_at or monotonic() - self._died_at < _WITNESS_MEMORY_S
        self.close()
        self._start()
        return is_recent

    def close(self) -> None:
        process, self._process, self._died_at = self._process, None, None
        if process:
            process.communicate()


def _forbid_core_dump() -> None:
    """Keep this process from dumping core, which could replace the command's dump."""
    import resource  # which Windows lacks

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def supervise(command: list[str], variables: dict[str, str]) -> ExitStatus:
    """Run the command to its end, and pass on the signals that only we got."""
    received: set[int] = set()
    due: list[int] = []
    child: subprocess.Popen[bytes] | None = None
    is_forwarding = False

    def forward_due() -> None:
        nonlocal is_forwarding
        while child and due and not is_forwarding:
            is_forwarding = True
            reached_group = witness.has_just_died()
            numbers = dict.fromkeys(due.pop(0) for _ in range(len(due)))
            with contextlib.suppress(ProcessLookupError):
                if os.name == "posix" and not (reached_group and _in_our_group(child.pid)):
                    for number in numbers:
                        child.send_signal(number)
            is_forwarding = False

    def on_signal(number: int, frame: object) -> None:
        received.add(number)
        due.append(number)
        forward_due()

    prepare = _preparing_child()
    witness = _Witness()
    # A signal that is ignored, as under nohup, stays ignored for the command too.
    for number in _FORWARDED:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, on_signal)
    try:
        child = subprocess.Popen(command, env=variables, close_fds=False, preexec_fn=prepare)
        for number in due[:]:  # came before the command existed
            due.remove(number)
            child.send_signal(number if os.name == "posix" else signal.SIGTERM)
        exit_code = child.wait()
    finally:
        child = None
        witness.close()
    return ExitStatus(exit_code, not received.isdisjoint(INTERRUPTING))


def _in_our_group(pid: int) -> bool:
    return os.getpgid(pid) == os.getpgrp()


def _preparing_child() -> Callable[[], None] | None:
    """The function that the child calls before it becomes the command."""
    if os.name != "posix":
        return None
    # While SIGCHLD is ignored, a child's exit status is lost. The command inherits what we did.
    inherited, die_with_us = signal.signal(signal.SIGCHLD, signal.SIG_DFL), _die_with_us()

    def prepare() -> None:
        signal.signal(signal.SIGCHLD, inherited)
        if die_with_us:
            die_with_us()

    return prepare


def _die_with_us() -> Callable[[], object] | None:
    """A function that has the child killed when we are, since SIGKILL can't be passed on."""
    if sys.platform != "linux":
        return None
    try:
        import ctypes  # slow to import, and a Python command has no supervisor

        prctl = ctypes.CDLL(None).prctl
    except (ImportError, OSError, AttributeError):
        return None
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def exit_like(status: ExitStatus) -> NoReturn:
    """End this process as the command ended: with its exit code, or by its signal."""
    number = -status.exit_code
    if number > 0 and os.name == "posix":
        _forbid_core_dump()
        with contextlib.suppress(OSError):
            signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
    code = SIGNAL_EXIT_BASE + number if number > 0 else status.exit_code
    os._exit(code - 2**32 * (code >= 2**31))  # Windows gives a crash's code unsigned
