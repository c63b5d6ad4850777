"""Has the collector work while the script has no need of the GIL, as in a backward pass.

Between tensor operations the script needs it every few microseconds, and would wait for us.
"""

import contextlib
from collections.abc import Iterator

from stepwatch.record.core import core
from stepwatch.record.unpatched import thread, time

_SHORTEST_NS = 1_000_000  # of a lull that is worth waiting for
_PIECE_NS = 500_000  # the work between two calls of `make_way`, roughly

_patient: tuple[int, float] | None = None  # a thread, and until when


@contextlib.contextmanager
def patience(seconds: float) -> Iterator[None]:
    """Within this, `make_way` may hold up this thread for that long in all."""
    global _patient
    _patient = thread.get_ident(), time.monotonic() + seconds
    try:
        yield
    finally:
        _patient = None


def hurry() -> None:
    """Someone waits for the patient thread, and so no lull may come."""
    global _patient
    _patient = None
    core.end_wait_for_lull()


def make_way() -> None:
    """Call before each piece of work."""
    patient = _patient
    if patient and patient[0] == thread.get_ident():
        usual_ns, lasted_ns, since_ns = core.last_lull()
        left_s = patient[1] - time.monotonic()
        is_likely = usual_ns >= _SHORTEST_NS and since_ns / 1e9 < left_s
        if is_likely and not 0 <= lasted_ns < usual_ns - _PIECE_NS:
            core.idle(core.wait_for_lull, (left_s,))
