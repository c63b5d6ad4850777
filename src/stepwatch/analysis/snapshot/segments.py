"""The allocator's segments as its history is undone, and how it sizes the blocks in them."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from typing import Final, NamedTuple

from stepwatch.snapshots.contents import AllocatorSettings, DeviceSnapshot, TraceEntry
from stepwatch.snapshots.errors import damaged

# These five are the caching allocator's own.
_MIB = 1 << 20
_BLOCK_STEP = 512  # bytes, of which every block is a multiple
MAX_SMALL_BYTES: Final = _MIB  # of a request to the small pool, and of a rest that is not split off
_SMALL_SEGMENT_BYTES = 2 * _MIB
_SHARED_SEGMENT_BYTES = 20 * _MIB  # for any larger request below half of this

_MAX_SORTED = 200_000  # segments, or large blocks. At 1 MiB or more each, no card holds so many
_LARGEST_ROUNDED_MIB = 32768  # the last key of `roundup_power2_divisions`

SEGMENT_ACTIONS: Final = frozenset(
    {"segment_alloc", "segment_free", "segment_map", "segment_unmap"}
)


class ReservedRange(NamedTuple):
    """A segment, or a stretch of an expandable one that is mapped."""

    start: int
    end: int
    is_large: bool  # of the pool for large requests
    is_expandable: bool
    is_private: bool


class SegmentMap:
    """A device's segments by address. They are those of the snapshot until entries are undone."""

    def __init__(self, device: DeviceSnapshot) -> None:
        self._starts: list[int] = []
        self._ranges: dict[int, ReservedRange] = {}
        self.reserved_bytes = 0
        for x in sorted(device.segments, key=lambda each: each.address):
            kind = x.segment_type == "large", x.is_expandable, any(x.segment_pool_id)
            self._add(ReservedRange(x.address, x.address + x.total_size, *kind))

    def __iter__(self) -> Iterator[ReservedRange]:
        """The segments in order, with mapped stretches that touch as one."""
        last = None
        for each in map(self._ranges.__getitem__, self._starts):
            if last and last.end == each.start and last.is_expandable and each.is_expandable:
                last = last._replace(end=each.end)
                continue
            if last:
                yield last
            last = each
        if last:
            yield last

    def around(self, address: int) -> ReservedRange | None:
        at = bisect_right(self._starts, address)
        found = self._ranges[self._starts[at - 1]] if at else None
        return found if found and address < found.end else None

    def undo(self, entry: TraceEntry) -> None:
        start, end = entry.addr, entry.addr + entry.size
        self._cut(start, end)
        if entry.action in ("segment_free", "segment_unmap"):
            is_large, is_mapped = entry.size > _SMALL_SEGMENT_BYTES, entry.action == "segment_unmap"
            self._add(ReservedRange(start, end, is_large, is_mapped, any(entry.pool_id)))

    def _add(self, added: ReservedRange) -> None:
        if added.start < added.end and added.start not in self._ranges:
            insert_address(self._starts, added.start)
            self._ranges[added.start] = added
            self.reserved_bytes += added.end - added.start

    def _cut(self, start: int, end: int) -> None:
        first = self.around(start)
        low = bisect_left(self._starts, first.start if first else start)
        high = bisect_left(self._starts, end)
        touched = [self._ranges.pop(each) for each in self._starts[low:high]]
        del self._starts[low:high]
        for each in touched:
            self.reserved_bytes -= each.end - each.start
            self._add(each._replace(end=start))
            self._add(each._replace(start=end))


def insert_address(addresses: list[int], address: int) -> None:
    """Keep a list sorted. That takes time by its length, so the length has a limit."""
    if len(addresses) >= _MAX_SORTED:
        raise damaged(f"a damaged snapshot, with over {_MAX_SORTED:,} segments or large blocks")
    insort(addresses, address)


def rounded(requested_bytes: int, settings: AllocatorSettings) -> int:
    """The smallest block that the allocator would give to a request."""
    step = _BLOCK_STEP
    power = 1 << max(requested_bytes.bit_length() - 1, 0)
    key = str(min(max(power // _MIB, 1), _LARGEST_ROUNDED_MIB))
    divisions = settings.roundup_power2_divisions.get(key, 0)
    if divisions > 1 and requested_bytes > _BLOCK_STEP * divisions:
        step = power // divisions
    return _multiple(max(requested_bytes, 1), step)


def new_segment_bytes(block_bytes: int) -> int:
    """What the allocator asks of the device for a block that fits into no segment."""
    if block_bytes <= MAX_SMALL_BYTES:
        return _SMALL_SEGMENT_BYTES
    if block_bytes < _SHARED_SEGMENT_BYTES // 2:
        return _SHARED_SEGMENT_BYTES
    return _multiple(block_bytes, _SMALL_SEGMENT_BYTES)


def _multiple(value: int, step: int) -> int:
    return -(-value // step) * step
