"""From the event log of all threads to each thread's rows."""

from collections.abc import Iterator

from stepwatch.record.events import EVENT, Event
from stepwatch.record.segmenter import Segmenter
from stepwatch.record.stepper import Stepper
from stepwatch.store.records import Rows
from stepwatch.store.rows import ROW

_Queues = dict[int, list[tuple[int, int, int, int]]]

_MAX_THREADS = 256
_COLLECTION = (Event.GC, Event.GC + 1)
_NO_LOOP = frozenset({*_COLLECTION, Event.CHECKPOINT, Event.CHECKPOINT + 1, Event.DROPPED})


class _ThreadTimeline:
    def __init__(self, number: int, start_ns: int) -> None:
        self.number = number
        self._stepper = Stepper()
        self.segmenter = Segmenter(start_ns, self._stepper.push, lead=True)
        self._final_count = 0
        self._preview = b""

    def changes(self, end_ns: int | None) -> Rows | None:
        """The rows that differ from those given before.

        They include a preview of the undecided ones, so a file is whole whenever it is read.
        """
        final = self._stepper.take_rows()
        preview = self._stepper.preview(self.segmenter.tail(end_ns))
        first, before, now = self._final_count, self._preview, final + preview
        self._final_count += len(final) // ROW.size
        self._preview = preview
        if now == before:
            return None
        same = 0
        while same < len(now) and now[same : same + ROW.size] == before[same : same + ROW.size]:
            same += ROW.size
        return Rows(self.number, first + same // ROW.size, now[same:])


class Timeline:
    def __init__(self, start_ns: int) -> None:
        self._start_ns = start_ns
        self._threads: dict[int, _ThreadTimeline] = {}
        self._changed: set[int] = set()
        self.left_out_threads = False

    def feed(self, events: bytes) -> None:
        numbers = set(memoryview(events).cast("i")[5::6])
        if len(numbers) == 1 and self._threads.keys() == numbers:
            self._threads[min(numbers)].segmenter.feed(EVENT.iter_unpack(events))
            self._changed |= numbers
            return
        queued: _Queues = {n: [] for n in self._threads}
        for event in EVENT.iter_unpack(events):
            _, _, code, number = event
            if code in _COLLECTION:  # it stops every thread
                for queue in queued.values():
                    queue.append(event)
            elif number in queued or (code not in _NO_LOOP and self._admit(number, queued)):
                queued[number].append(event)
                self._changed.add(number)
        self._deliver(queued)

    def _deliver(self, queued: _Queues) -> None:
        for number, queue in queued.items():
            self._threads[number].segmenter.feed(queue)
            queue.clear()

    def _admit(self, number: int, queued: _Queues) -> bool:
        self._deliver(queued)
        # Autograd's own threads run hooks and nested passes for a thread that waits for them.
        if any(thread.segmenter.in_backward for thread in self._threads.values()):
            return False
        if len(self._threads) >= _MAX_THREADS:
            self.left_out_threads = True
            return False
        self._threads[number], queued[number] = _ThreadTimeline(number, self._start_ns), []
        return True

    def changes(self, *, final: bool = False, end_ns: int | None = None) -> Iterator[Rows]:
        changed, self._changed = set(self._threads) if final else self._changed, set()
        for number in sorted(changed):
            if rows := self._threads[number].changes(end_ns):
                yield rows
