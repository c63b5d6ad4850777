from types import CodeType
from typing import Any

from typing_extensions import Self

from stepwatch.record.sampling.frame_layouts import FrameLayout
from stepwatch.record.sampling.samples import RawSample

class Sampler:
    """Reads every thread's frames without the GIL. `tags` is the core's."""

    def __new__(cls, layout: FrameLayout, tags: object, /) -> Self: ...
    def read_own(self) -> list[tuple[int, int, int, int]]:
        """This thread's frames as the layout gives them, or none if that makes no sense.

        Each has its code's id, its instruction's offset, and the ids of its function and globals.
        """

    def read_directly(self) -> bool:
        """Read this thread without system calls, if it is the process's first. Return whether.

        Call it only where this thread's outermost frame is its first, and so not in a greenlet.
        """

    def set_period(self, period_ns: float, /) -> None: ...
    def next_turn(self) -> int:
        """End any `run`, and return the turn for the next."""

    def run(self, turn: int, /) -> int:
        """Sample until the turn is over, or the process was suspended.

        Return the length of that suspension in nanoseconds, or 0.
        """

    def watch(self, ident: int, native_id: int, /) -> None:
        """Tell of a thread that Python has started. With a native id of -1, it is not sampled."""

    def take(self) -> tuple[list[RawSample], dict[int, tuple[int, int]], int, int, int]:
        """The samples since the last call, and for each code its function's and globals' ids.

        Three totals follow: the moments sampled, those that were late, and the CPU time taken.
        """

def wake_promptly() -> None:
    """Name this thread "stepwatch-stack", and ask the scheduler to run it as soon as it wakes."""

def read_stacks(
    codes: dict[int, tuple[CodeType, dict[str, Any]]], skipped: set[int], /
) -> dict[int, bytes | None]:
    """Each thread's stack, from its innermost frame, or None for a thread in `skipped`.

    A frame is two 64-bit numbers: its code's id and its instruction's offset. Each code is put
    in `codes`, with its globals; or their texts and modules, if no module holds them. No frame is
    kept, since that would keep its tensors.
    """

# These take any number for an id, and give None unless the object is there and alive.

def globals_at(address: int, /) -> dict[str, Any] | None:
    """As `read_stacks` gives them."""

def code_of(function: int, code: int, /) -> CodeType | None: ...
def code_under(globals: int, code: int, /) -> CodeType | None:
    """Search what the globals lead to: functions, classes, closures and objects."""
