"""Follows when each model is updated, from which a report tells one training from the next."""

from itertools import compress

from stepwatch.record.native.events import CODE_AT, EVENT, Event
from stepwatch.store.records import ModelUpdates

_MAX_OPTIMIZERS = 256  # so that memory stays flat in a loop that builds one for each batch
_IS_UPDATE = bytes(code == Event.OPTIMIZER for code in range(256))


class UpdateLog:
    """Reads the events of all threads, and keeps each model's first and latest update."""

    def __init__(self) -> None:
        self._model_of: dict[int, int] = {}  # by the optimizer's id
        self._next_model: int | None = None
        self._changed: dict[int, tuple[int, int]] = {}

    def feed(self, events: bytes) -> None:
        codes, done = events[CODE_AT :: EVENT.size], 0
        words = memoryview(events).cast("q")
        times, details = words[:: EVENT.size // 8], words[1 :: EVENT.size // 8]
        while (at := codes.find(Event.SETUP, done)) >= 0:
            self._add(codes[done:at], times[done:at], details[done:at])
            if self._next_model is not None:
                self._model_of.pop(details[at], None)
                self._model_of[details[at]], self._next_model = self._next_model, None
            if len(self._model_of) > _MAX_OPTIMIZERS:
                del self._model_of[next(iter(self._model_of))]
            done = at + 1
        self._add(codes[done:], times[done:], details[done:])

    def take(self) -> list[ModelUpdates]:
        """For the models that were updated since the last call."""
        changed, self._changed = self._changed, {}
        return [ModelUpdates(number, *times) for number, times in changed.items()]

    def _add(self, codes: bytes, times: memoryview, details: memoryview) -> None:
        if (at := codes.rfind(Event.WEIGHTS)) >= 0:
            self._next_model = details[at] >> 1
        if (first := codes.find(Event.OPTIMIZER)) < 0:
            return
        if len(self._model_of) > 1:
            is_update = codes.translate(_IS_UPDATE)
            pairs = list(zip(compress(details, is_update), compress(times, is_update), strict=True))
        else:  # most runs, which need not pay for each step
            pairs = [(details[x], times[x]) for x in (first, codes.rfind(Event.OPTIMIZER))]
        firsts = dict(reversed(pairs))
        for optimizer, last_ns in dict(pairs).items():
            if (number := self._model_of.get(optimizer)) is not None:
                known = self._changed.get(number, (firsts[optimizer], last_ns))
                self._changed[number] = min(known[0], firsts[optimizer]), max(known[1], last_ns)
