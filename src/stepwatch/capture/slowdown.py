"""Notices a lasting rise in step time."""

import math
from collections import deque
from statistics import median

_SKIPPED_STEPS = 3  # the first ones are slow in any run
# A block has enough steps for a median, and enough time for one hiccup not to fill it.
_BLOCK_STEPS, _BLOCK_NS = 8, 100_000_000
_MAX_BLOCK_STEPS = 1000  # so that the median of very short steps stays cheap
# A slowdown that is over sooner than this would be gone before its window.
_LASTING_BLOCKS, _LASTING_NS = 3, 1_000_000_000
_RISE = 1.3  # times the normal step, so that a machine's usual jitter opens no window
_FIRST_PAUSE_NS = 60_000_000_000  # after a window. Each later pause is twice as long


class SlowdownWatch:
    """Watches step times for `capture_on_slowdown`.

    It goes by the medians of blocks of steps, which a validation or a checkpoint does not move.
    """

    def __init__(self) -> None:
        self._skipped = 0
        self._block: list[int] = []
        self._block_ns = 0
        self._medians = deque[float](maxlen=_LASTING_BLOCKS)
        self._normal_ns = math.inf
        self._slow_blocks = self._slow_ns = 0
        self._quiet_until_ns, self._pause_ns = -math.inf, _FIRST_PAUSE_NS

    def has_slowed(self, step_ns: int, now_ns: int) -> bool:
        if self._skipped < _SKIPPED_STEPS:
            self._skipped += 1
            return False
        self._block.append(step_ns)
        self._block_ns += step_ns
        if len(self._block) < (_BLOCK_STEPS if self._block_ns >= _BLOCK_NS else _MAX_BLOCK_STEPS):
            return False
        self._medians.append(typical_ns := median(self._block))
        is_slow = typical_ns > _RISE * self._normal_ns
        self._slow_blocks = (self._slow_blocks + 1) * is_slow
        self._slow_ns = (self._slow_ns + self._block_ns) * is_slow
        self._block, self._block_ns = [], 0
        if self._normal_ns == math.inf or len(self._medians) == _LASTING_BLOCKS:
            self._normal_ns = min(self._normal_ns, max(self._medians))
        is_lasting = self._slow_blocks >= _LASTING_BLOCKS and self._slow_ns >= _LASTING_NS
        if not is_lasting or now_ns < self._quiet_until_ns:
            return False
        self._normal_ns = max(self._medians)  # only a further rise is news
        self._quiet_until_ns, self._pause_ns = now_ns + self._pause_ns, 2 * self._pause_ns
        return True
