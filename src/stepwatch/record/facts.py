"""The queue of records that hooks make on the script's threads, until the collector takes them."""

from collections import deque

from stepwatch.store.records import Record

_MAX_PENDING = 4096  # so that memory stays flat in a process whose collector never starts

_pending: deque[Record] = deque(maxlen=_MAX_PENDING)

add = _pending.append


def take() -> list[Record]:
    return [_pending.popleft() for _ in range(len(_pending))]
