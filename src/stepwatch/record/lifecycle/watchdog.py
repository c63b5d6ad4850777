"""Notices that a loop has stood still for far longer than usual. It stops nothing."""

from stepwatch.record.native.core import core
from stepwatch.record.native.stacks import known_threads, stacks
from stepwatch.record.sampling.code_facts import describe_function, line_at
from stepwatch.record.sampling.stack_table import Code
from stepwatch.record.steps.counting import Counts, counts
from stepwatch.record.steps.timeline import LoopPosition
from stepwatch.store.records import Function, Stall, ThreadStack, storable

_LEAST_NS = 10_000_000_000  # a healthy loop pauses for seconds, to save or to start its workers
_BEFORE_ANY_STEP_NS = 300_000_000_000  # loading data and compiling can take minutes
_UNWINDING_NS = 3_000_000_000  # a timeout or Ctrl-C logs events too, on its way out
_STEPS, _EARLIER_PAUSES = 30, 2  # times each of these is far longer than usual
_MAX_THREADS, _MAX_FRAMES = 32, 96  # these keep a record small


class Watchdog:
    """Learns a loop's pace and reports a standstill. The collector's thread asks at each tick."""

    def __init__(self, now_ns: int) -> None:
        self._origin, self.start_ns = counts(), now_ns
        self._first_step: tuple[int, int] | None = None  # when it was seen, and the count then
        self._active_ns, self._step_ns, self._longest_pause_ns = now_ns, 0.0, 0
        self._reported_ns = 0  # the length of the standstill, when it was last written
        self._place: list[tuple[Function, int]] | None = None
        self._has_moved, self._seen = False, (0, 0)
        self._stood_at: Counts | None = None  # while a standstill is on record
        self._stirred_ns = 0

    @property
    def limit_ns(self) -> int:
        if not self._first_step:
            return _BEFORE_ANY_STEP_NS
        return int(max(_LEAST_NS, _STEPS * self._step_ns, _EARLIER_PAUSES * self._longest_pause_ns))

    def excuse(self, thread: int, now_ns: int) -> None:
        """A thread that asks for a report, as a notebook's next cell does, is not stuck."""
        self._seen = thread, now_ns

    def look(self, now_ns: int, position: LoopPosition, ident: int | None) -> Stall | None:
        """A record when a standstill is noticed, has doubled or is over."""
        steps = counts().steps_since(self._origin)
        thread, seen_ns = self._seen
        active_ns = max(position.active_ns, seen_ns * (thread == ident))
        if active_ns > self._active_ns:
            self._on_progress(active_ns, steps)
        if self._stood_at and not self._reported_ns and self._has_gone_on(now_ns):
            self._stood_at = None
            return Stall(now_ns, 0)
        idle_ns = now_ns - self._active_ns
        if idle_ns < self.limit_ns / 2:
            return None
        threads = _stacks(ident)
        place = threads[0].frames
        self._has_moved |= self._place not in (None, place)
        self._place = place
        if idle_ns < max(self.limit_ns, 2 * self._reported_ns):
            return None
        self._reported_ns, has_moved, self._has_moved = idle_ns, self._has_moved, False
        self._stood_at = counts()
        return Stall(now_ns, idle_ns, position.phase, position.is_evaluating, has_moved, threads)

    def _has_gone_on(self, now_ns: int) -> bool:
        return counts() != self._stood_at or now_ns - self._stirred_ns >= _UNWINDING_NS

    def _on_progress(self, active_ns: int, steps: int) -> None:
        if self._first_step:
            since_ns, earlier = self._first_step
            if steps > earlier:
                self._step_ns = (active_ns - since_ns) / (steps - earlier)
            self._longest_pause_ns = max(self._longest_pause_ns, active_ns - self._active_ns)
        elif steps:
            self._first_step = active_ns, steps
            # All that is known so far, though it includes some set-up.
            self._step_ns = min((active_ns - self.start_ns) / steps, _BEFORE_ANY_STEP_NS / _STEPS)
        if self._reported_ns:
            self._stirred_ns = active_ns
        self._active_ns = active_ns
        self._reported_ns, self._place, self._has_moved = 0, None, False


def _stacks(training: int | None) -> list[ThreadStack]:
    """The training thread's first, even if it has ended."""
    codes: dict[int, Code] = {}
    # Not by frames, whose locals would end on this thread if their calls returned meanwhile.
    found, known = stacks.read_stacks(codes, core.own_threads), known_threads()
    others = [ident for ident, packed in found.items() if packed and ident != training]

    def described(ident: int) -> ThreadStack:
        words = memoryview(found.get(ident) or b"").cast("q")[: 2 * _MAX_FRAMES]
        frames = [
            (describe_function(*codes[key]), line_at(codes[key][0], offset))
            for key, offset in zip(words[::2], words[1::2], strict=True)
        ]
        name, _ = known.get(ident, ("", 0))
        return ThreadStack(storable(name), [x for x in frames[::-1] if x[0].package != "stepwatch"])

    return list(map(described, [training or 0, *others][:_MAX_THREADS]))
