"""Undoes a device's history, from the snapshot backwards, to find each block's size and life.

Going backwards needs no knowledge of the start, which `max_entries` may have dropped.
"""

import functools
from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate
from typing import Final

from stepwatch.analysis.schema.snapshot import SnapshotState
from stepwatch.analysis.snapshot.segments import (
    MAX_SMALL_BYTES,
    SEGMENT_ACTIONS,
    SegmentMap,
    insert_address,
    rounded,
)
from stepwatch.snapshots.contents import DeviceSnapshot, Frames, TraceEntry

# A moment is the index of the last entry that has happened.
BEFORE_HISTORY: Final = -1
NEVER: Final = 2**62


@dataclass(slots=True)
class BlockLife:
    """One block, from its allocation until its memory can be used again."""

    address: int
    size_bytes: int
    freed_at: int
    released_at: int  # later than `freed_at` if another stream was using it
    allocated_at: int = BEFORE_HISTORY
    frames: Frames = None
    category: str | None = None


class Replay:
    """Every block of a device's history, and a moment of most allocated bytes."""

    def __init__(self, device: DeviceSnapshot) -> None:
        self._device, self._segments = device, SegmentMap(device)
        self._rounded = functools.cache(lambda size: rounded(size, device.settings))
        self._active: dict[int, BlockLife] = {}
        self._large: list[int] = []  # the addresses of those that are large, in order
        self._segment_entries: list[int] = []  # the latest first
        self.blocks: list[BlockLife] = []
        self.oom_entries: list[int] = []  # the latest first
        self.unmatched_bytes = 0  # in entries that contradict what came after them
        self.end = len(device.entries) - 1
        self.max_reserved_bytes = self._segments.reserved_bytes
        self._add_final_blocks()
        self._undo_history()
        self.start_bytes, self.peak_bytes, self.peak_at = self._find_peak()

    def allocated(self, moment: int) -> list[BlockLife]:
        return [x for x in self.blocks if x.allocated_at <= moment < x.freed_at]

    def state(self, moment: int) -> SnapshotState:
        segments = SegmentMap(self._device)
        for at in self._segment_entries:
            if at > moment:
                segments.undo(self._device.entries[at])
        active = [x for x in self.blocks if x.allocated_at <= moment < x.released_at]
        active.sort(key=lambda x: x.address)
        addresses = [x.address for x in active]
        free = fragmented = private = largest = count = 0
        for each in segments:
            inside = active[bisect_left(addresses, each.start) : bisect_left(addresses, each.end)]
            starts = [each.start, *(x.address + x.size_bytes for x in inside)]
            ends = [*(x.address for x in inside), each.end]
            gaps = [max(end - start, 0) for start, end in zip(starts, ends, strict=True)]
            free += sum(gaps)
            private += sum(gaps) * each.is_private
            # The free pages of an expandable segment can be unmapped and used elsewhere.
            fragmented += sum(gaps) * bool(inside and not each.is_expandable)
            largest, count = max(largest, *gaps), count + 1
        return SnapshotState(
            reserved_bytes=segments.reserved_bytes,
            allocated_bytes=sum(x.size_bytes for x in active if moment < x.freed_at),
            pending_bytes=sum(x.size_bytes for x in active if moment >= x.freed_at),
            free_bytes=free,
            fragmented_bytes=fragmented,
            private_free_bytes=private,
            largest_free_bytes=largest,
            segments=count,
        )

    def _add_final_blocks(self) -> None:
        stored = [x for each in self._device.segments for x in each.blocks if x.state != "inactive"]
        for x in sorted(stored, key=lambda each: each.address):
            if x.address not in self._active:
                freed_at = NEVER if x.state == "active_allocated" else BEFORE_HISTORY
                life = BlockLife(x.address, x.size, freed_at, NEVER, frames=x.frames)
                life.category = x.category
                self._add(life)

    def _undo_history(self) -> None:
        entries = self._device.entries
        has_requests = _has_free_requests(entries)
        for at in range(self.end, BEFORE_HISTORY, -1):
            entry = entries[at]
            action = entry.action
            if action == "alloc":
                self._undo_alloc(entry, at)
            elif action == "free_completed" and has_requests:
                self._undo_release(entry, at)
            elif action in ("free_requested", "free_completed", "free"):
                self._undo_free(entry, at)
            elif action in SEGMENT_ACTIONS:
                self._segments.undo(entry)
                self._segment_entries.append(at)
                reserved = self._segments.reserved_bytes
                self.max_reserved_bytes = max(self.max_reserved_bytes, reserved)
            elif action == "oom":
                self.oom_entries.append(at)

    def _find_peak(self) -> tuple[int, int, int]:
        """The bytes at the start and at the peak, and the peak's moment."""
        changes = [0] * (self.end + 2)  # the first is for what came before the history
        for block in self.blocks:
            changes[block.allocated_at + 1] += block.size_bytes
            if block.freed_at != NEVER:
                changes[block.freed_at + 1] -= block.size_bytes
        totals = list(accumulate(changes))
        most = max(totals)
        peaks = [at - 1 for at, total in enumerate(totals) if total == most and changes[at]]
        # Steady steps peak alike. Of one in the middle, the most is known before and after.
        return totals[0], most, peaks[len(peaks) // 2] if peaks else BEFORE_HISTORY

    def _undo_alloc(self, entry: TraceEntry, at: int) -> None:
        block = self._active.pop(entry.addr, None)
        if block and block.size_bytes > MAX_SMALL_BYTES:
            del self._large[bisect_left(self._large, block.address)]
        if block is None or block.freed_at == BEFORE_HISTORY:
            self.unmatched_bytes += entry.size
            return
        block.allocated_at = at
        block.frames = entry.frames or block.frames
        block.category = entry.category or block.category

    def _undo_release(self, entry: TraceEntry, at: int) -> BlockLife | None:
        if entry.addr in self._active:
            self.unmatched_bytes += entry.size
            return None
        block = BlockLife(entry.addr, self._rounded(entry.size), BEFORE_HISTORY, at)
        self._add(block)
        if block.size_bytes > MAX_SMALL_BYTES:
            self._close_gaps(block)
        return block

    def _undo_free(self, entry: TraceEntry, at: int) -> None:
        block = self._active.get(entry.addr)
        if block is None or block.freed_at != BEFORE_HISTORY:
            block = self._undo_release(entry, at)
        if block:
            block.freed_at = at

    def _add(self, block: BlockLife) -> None:
        self.blocks.append(block)
        self._active[block.address] = block
        if block.size_bytes > MAX_SMALL_BYTES:
            insert_address(self._large, block.address)

    def _close_gaps(self, block: BlockLife) -> None:
        """Find the sizes that torch counts, of which an entry gives only the request.

        The allocator leaves no free block of 1 MiB or less in a large segment. So a gap as small
        as that, on either side of this block, is part of the block before the gap.
        """
        segment = self._segments.around(block.address)
        if segment is None or not segment.is_large or segment.is_expandable:
            return
        at = bisect_left(self._large, block.address)
        room = min([segment.end, *self._large[at + 1 : at + 2]]) - block.address
        is_never_split = 0 <= self._device.settings.max_split_size <= block.size_bytes
        if is_never_split or room - block.size_bytes <= MAX_SMALL_BYTES:
            block.size_bytes = max(room, block.size_bytes)
        if at and self._large[at - 1] >= segment.start:
            before = self._active[self._large[at - 1]]
            if 0 < block.address - before.address - before.size_bytes <= MAX_SMALL_BYTES:
                before.size_bytes = block.address - before.address


def _has_free_requests(entries: list[TraceEntry]) -> bool:
    """Whether the first of a free's two entries was recorded. `skip_actions` can leave it out."""
    if any(each.action == "free_requested" for each in entries):
        return True
    allocated = set()
    for entry in entries:
        if entry.action == "alloc":
            allocated.add(entry.addr)
        elif entry.action == "free_completed" and entry.addr in allocated:
            return False
    return True
