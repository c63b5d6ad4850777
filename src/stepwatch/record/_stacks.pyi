from types import CodeType
from typing import Any

def find_interval(current_us: int, /) -> bool:
    """Return whether `wait_until` will get the GIL promptly. Give the switch interval."""

def usual_interval_s(seen_s: float, /) -> float:
    """The script's own switch interval, given one that may have been read during our wait."""

def wake_promptly() -> None:
    """Name this thread "stepwatch-stack", and ask the scheduler to run it as soon as it wakes."""

def wait_until(due_ns: int, thread_ids: tuple[int, ...], /) -> tuple[int, int]:
    """Sleep until a time on the monotonic clock, and take the GIL.

    Return a bit for each of the first 64 threads that was runnable just before that, or -1 if
    that can't be told; and how long the GIL took to come.
    """

def read_stacks(
    codes: dict[int, tuple[CodeType, dict[str, Any]]], skipped: set[int], /
) -> dict[int, bytes | None]:
    """Each thread's stack, from its innermost frame, or None for a thread in `skipped`.

    A frame is two 64-bit numbers: its code's id and its instruction's offset. Each code is put
    in `codes`, with its globals; or their texts and modules, if no module holds them. No frame is
    kept, since that would keep its tensors.
    """
