"""Records that hooks make on the script's threads, waiting for the collector."""

from collections import deque

from stepwatch.store.records import Record

_pending: deque[Record] = deque(maxlen=4096)

add = _pending.append


def take() -> list[Record]:
    return [_pending.popleft() for _ in range(len(_pending))]
