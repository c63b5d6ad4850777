"""Measures one device of a snapshot: its peak by kind and by line, and why requests failed."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Final

from stepwatch.analysis.schema.snapshot import (
    MemoryKind,
    OomCause,
    SnapshotDevice,
    SnapshotKind,
    SnapshotLine,
    SnapshotOom,
    SnapshotState,
)
from stepwatch.analysis.snapshot.kinds import BlockKinds
from stepwatch.analysis.snapshot.origins import Doing, Origin, Origins
from stepwatch.analysis.snapshot.replay import BEFORE_HISTORY, BlockLife, Replay
from stepwatch.analysis.snapshot.segments import new_segment_bytes
from stepwatch.snapshots.contents import DeviceSnapshot, TraceEntry
from stepwatch.system.units import size

NO_STACK: Final = "(no stack)"
_IN_BACKWARD = "(the backward pass)"
_ONLY_NATIVE = "(no Python frame)"

_MAX_OOMS = 5  # that are explained. A search for a batch size has many, and each takes a replay
_MAX_UNMATCHED_SHARE = 0.01  # of the peak. With more, the peak could be wrong in its second digit

_Place = tuple[str, str | None, int | None]


def measure_device(device: DeviceSnapshot, origins: Origins) -> tuple[SnapshotDevice, list[str]]:
    """A device's figures, and notes on how far its history can be trusted."""
    replay, entries = Replay(device), device.entries
    has_history = len(entries) > 1  # enabled="state" keeps one entry
    fits = replay.unmatched_bytes <= _MAX_UNMATCHED_SHARE * replay.peak_bytes
    oom_entries = replay.oom_entries
    notes = list(_notes(replay, fits)) if has_history else []
    if not (has_peak := has_history and fits):
        replay = Replay(device._replace(entries=[]))
    final = replay.state(replay.end)

    def oom(at: int) -> SnapshotOom:
        entry = entries[at]
        state = replay.state(at) if has_peak else None
        where = origins(entry.frames).where
        return SnapshotOom(entry.size, entry.device_free, _cause(entry, state), where, state)

    kinds = BlockKinds(entries if has_peak else [], origins, max(oom_entries, default=-1))
    held = list(kinds.of(replay.allocated(replay.peak_at)))
    is_reached = replay.peak_at > BEFORE_HISTORY
    measured = SnapshotDevice(
        index=device.device,
        entries=len(entries),
        has_expandable_segments=device.settings.expandable_segments
        or any(each.is_expandable for each in device.segments),
        peak=replay.state(replay.peak_at) if has_peak else None,
        peak_where=origins(entries[replay.peak_at].frames).where if is_reached else None,
        max_reserved_bytes=replay.max_reserved_bytes,
        final=final,
        kinds=_by_kind(held, replay.peak_bytes),
        lines=_by_line(held, replay.peak_bytes),
        oom_count=len(oom_entries),
        ooms=[oom(at) for at in reversed(oom_entries[:_MAX_OOMS])],
    )
    return measured, notes


def _notes(replay: Replay, fits: bool) -> Iterator[str]:
    if not fits:
        yield (
            "The history does not lead to the blocks in the snapshot, so no peak is given. Record "
            "without skip_actions, and take the snapshot before the recording is stopped."
        )
        return
    if replay.unmatched_bytes:
        yield (
            f"Entries for {size(replay.unmatched_bytes)} match no block, so the peak may be wrong "
            "by that much."
        )
    if replay.start_bytes:
        yield (
            f"The history starts with {size(replay.start_bytes)} already allocated: the recording "
            "began late, or max_entries dropped its start. An earlier peak would not show."
        )


def _cause(entry: TraceEntry, state: SnapshotState | None) -> OomCause:
    if state is None or entry.device_free is None:
        return "unknown"
    if entry.device_free >= new_segment_bytes(entry.size):
        return "limit"
    free = state.free_bytes + entry.device_free
    if free < entry.size:
        return "full"
    if state.largest_free_bytes >= entry.size or free - state.private_free_bytes < entry.size:
        return "unusable"
    # The device may have had room for the request, but not for the segment around it.
    return "full" if entry.device_free >= entry.size > state.free_bytes else "fragmentation"


def _by_kind(held: list[tuple[BlockLife, Origin, MemoryKind]], total: int) -> list[SnapshotKind]:
    sizes = defaultdict[MemoryKind, list[int]](list)
    for block, _, kind in held:
        sizes[kind].append(block.size_bytes)
    rows = [SnapshotKind(kind, sum(x), len(x), sum(x) / (total or 1)) for kind, x in sizes.items()]
    return sorted(rows, key=lambda row: -row.size_bytes)


def _by_line(held: list[tuple[BlockLife, Origin, MemoryKind]], total: int) -> list[SnapshotLine]:
    sizes = defaultdict[tuple[_Place, MemoryKind], list[int]](list)
    for block, origin, kind in held:
        sizes[_place(origin), kind].append(block.size_bytes)
    rows = [
        SnapshotLine(*place, kind, sum(x), len(x), sum(x) / (total or 1))
        for (place, kind), x in sizes.items()
    ]
    return sorted(rows, key=lambda row: -row.size_bytes)


def _place(origin: Origin) -> _Place:
    if where := origin.where:
        return where.function, where.file, where.line
    if origin.doing == Doing.NO_STACK:
        return NO_STACK, None, None
    return _IN_BACKWARD if origin.in_backward else _ONLY_NATIVE, None, None
