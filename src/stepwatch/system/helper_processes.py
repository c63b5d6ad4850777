"""Runs a function over items in fresh interpreters.

multiprocessing would fork a process that has threads, or run the user's script again.
"""

import contextlib
import os
import pickle
import pkgutil
import queue
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
OnProgress = Callable[[int], None]
# A function that can be pickled, or its name as "module:function" if only the helper may import it.
_Work = Callable[[_Item, OnProgress], _Result] | str

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_PROGRESS, _RESULT, _ERROR = range(3)
_MAX_PROCESSES = 16  # so that a report does not take over a large, shared machine


class HelperDied(Exception):
    """A helper process ended without an answer, as when the system kills it for its memory."""


def ignore_progress(amount: int) -> None:
    pass


def _environment() -> dict[str, str]:
    """A copy of `os.environ`. A plain one raises KeyError if the script removes a variable."""
    return {name: value for name in os.environ if (value := os.environ.get(name)) is not None}


class HelperProcess(Generic[_Item, _Result]):
    """A function that runs in a process of its own, started at the first call and if it died."""

    def __init__(self, function: _Work[_Item, _Result]) -> None:
        self._function = function
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, item: _Item, on_progress: OnProgress = ignore_progress) -> _Result:
        process = self._process = self._process or subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_environment() | {"STEPWATCH_DISABLE": "1", "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        assert process.stdin and process.stdout
        try:
            process.stdin.write(pickle.dumps((self._function, item)))
            process.stdin.flush()
            while (message := pickle.load(process.stdout))[0] == _PROGRESS:
                on_progress(message[1])
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            self.close()
            raise HelperDied("its helper process died, perhaps for lack of memory") from None
        if message[0] == _ERROR:
            raise message[1]
        result: _Result = message[1]
        return result

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with contextlib.suppress(OSError), process:
                pass


def call_in_a_process(function: _Work[_Item, _Result], item: _Item) -> _Result:
    with contextlib.closing(HelperProcess(function)) as helper:
        return helper.call(item)


def map_in_processes(
    function: Callable[[_Item, OnProgress], _Result],
    items: list[_Item],
    processes: int,
    on_progress: OnProgress = ignore_progress,
) -> Iterator[_Result | HelperDied]:
    """The function's result for each item, in order, or HelperDied where its process died.

    With fewer than two processes it runs in this one. `function` must be importable by its name.
    """
    if (processes := min(processes, _MAX_PROCESSES)) < 2:
        yield from (function(item, on_progress) for item in items)
        return
    # Not at the top: it can't be imported at exit, when a window may still need a helper process.
    from concurrent.futures import ThreadPoolExecutor

    helpers = [HelperProcess(function) for _ in range(processes)]
    free = queue.SimpleQueue[HelperProcess[_Item, _Result]]()
    for helper in helpers:
        free.put(helper)

    def run(item: _Item) -> _Result | HelperDied:
        helper = free.get()
        try:
            return helper.call(item, on_progress)
        except HelperDied as death:
            return death
        finally:
            free.put(helper)

    threads = ThreadPoolExecutor(processes)
    try:
        yield from threads.map(run, items)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for helper in helpers:
            helper.close()


def serve() -> None:
    """A helper process's main loop: answer the pickled calls on stdin until that closes."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a stray print must not break the answers

    def send(*message: Any) -> None:
        try:
            answers.write(pickle.dumps(message))
            answers.flush()
        except OSError:  # the parent is gone
            os._exit(1)

    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        function, item = pickle.load(requests)
        try:
            function = pkgutil.resolve_name(function) if isinstance(function, str) else function
            send(_RESULT, function(item, lambda amount: send(_PROGRESS, amount)))
        except Exception as error:
            send(_ERROR, error)
