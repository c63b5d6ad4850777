"""Puts the report on a memory snapshot together, and words its verdict, advice and notes."""

from collections.abc import Iterator

from stepwatch.analysis.naming import located, place_of
from stepwatch.analysis.schema.snapshot import (
    MemoryKind,
    SnapshotDevice,
    SnapshotLine,
    SnapshotOom,
    SnapshotReport,
)
from stepwatch.analysis.snapshot.device import NO_STACK, measure_device
from stepwatch.analysis.snapshot.origins import origin_reader
from stepwatch.snapshots.contents import DeviceSnapshot
from stepwatch.system.units import size

_FRAGMENTED_SHARE = 0.2  # of what is reserved at the peak. Healthy loops leave up to about 0.1
_FRAGMENTED_BYTES = 256 * 10**6  # less is a few 20 MiB segments, and decides no batch size
_MAIN_SHARE = 1 / 3  # of the peak, from which halving a kind is worth a change
_PILE_SHARE, _PILE_BLOCKS = 0.5, 32  # of the peak, in more blocks than a batch has
_NOTED_SHARE = 0.05  # of the peak that has no stack, from which the tables mislead without a note

_RECORD = "torch.cuda.memory._record_memory_history()"
_EXPANDABLE = (
    "Set PYTORCH_ALLOC_CONF=expandable_segments:True (in older torch, PYTORCH_CUDA_ALLOC_CONF), "
    "so that free memory in one segment can serve a request that fits in none."
)
_TO_SHRINK: dict[MemoryKind, str] = {
    "activations": "To hold fewer activations, use torch.utils.checkpoint, or smaller batches "
    "with gradient accumulation. If no backward pass follows, use torch.no_grad().",
    "optimizer_state": "To hold less optimizer state, shard it over ranks with FSDP or "
    "ZeroRedundancyOptimizer, or use an 8-bit optimizer, which changes results.",
}
_INFERRED = (
    "Kinds are inferred from stacks and lifetimes, since a snapshot names no tensors. Parameters "
    "include buffers. Other is batches, workspaces, and temporaries of the backward pass and the "
    "optimizer."
)


def snapshot_report(file: str, stored: list[DeviceSnapshot]) -> SnapshotReport:
    origins = origin_reader()
    devices, notes = [], []
    for each in stored:
        device, its_notes = measure_device(each, origins)
        devices.append(device)
        notes += [f"Device {each.device}: " * (len(stored) > 1) + note for note in its_notes]
    if not devices:
        verdict = "The snapshot is empty: the process had reserved no memory on any device."
        advice = ["Take the snapshot in the process that trains, after it has used the GPU."]
        return SnapshotReport(file=file, verdict=verdict, advice=advice, devices=[], notes=[])
    main = max(devices, key=lambda x: (bool(x.ooms), (x.peak or x.final).allocated_bytes))
    return SnapshotReport(
        file=file,
        verdict=" ".join(_verdict(main)),
        advice=list(_advice(main)),
        devices=devices,
        notes=[*notes, *_notes(devices)],
    )


def _verdict(device: SnapshotDevice) -> Iterator[str]:
    peak, final = device.peak, device.final
    if device.ooms:
        yield _failure(device.index, device.ooms[-1])
    if peak:
        yield f"Device {device.index} peaked at {size(peak.allocated_bytes)}{_mostly(device)}."
    else:
        yield (
            f"Device {device.index} held {size(final.allocated_bytes)} at the time of the "
            f"snapshot{_mostly(device)}. Its peak is unknown."
        )
    if pile := _pile(device):
        yield (
            f"{pile.share:.0%} of that is {pile.blocks:,} blocks from {pile.function} "
            f"({place_of(pile.file or '', pile.line or 0)}), which may be piling up."
        )
    if peak and not device.ooms and _is_fragmented(device):
        yield (
            f"Memory was fragmented: of the {size(peak.reserved_bytes)} reserved then, "
            f"{size(peak.fragmented_bytes)} was free in segments that were partly in use."
        )


def _pile(device: SnapshotDevice) -> SnapshotLine | None:
    """Many blocks of one line's, which are neither the model's nor freed by a backward pass."""
    line = next(iter(device.lines), None)
    is_many = line and line.share >= _PILE_SHARE and line.blocks >= _PILE_BLOCKS
    return line if line and is_many and line.kind == "other" and line.file else None


def _mostly(device: SnapshotDevice) -> str:
    if not device.kinds or device.kinds[0].kind in ("other", "unknown"):
        return ""
    main = device.kinds[0]
    return f", of which {size(main.size_bytes)} is {main.kind.replace('_', ' ')}"


def _failure(index: int, oom: SnapshotOom) -> str:
    asker = f" by {located(oom.where)}" if oom.where else ""
    what = f"Device {index} ran out of memory on a request for {size(oom.requested_bytes)}{asker}."
    if oom.state is None or oom.device_free_bytes is None:
        return what
    free = size(oom.state.free_bytes + oom.device_free_bytes)
    # More than the request was still too little for a new segment, and so is no piece to name.
    outside = oom.device_free_bytes * (oom.device_free_bytes < oom.requested_bytes)
    largest = size(max(oom.state.largest_free_bytes, outside))
    why = {
        "full": f"Only {free} was free in all, so fragmentation is not the cause.",
        "fragmentation": f"The cause is fragmentation: {free} was free in all, but no more than "
        f"{largest} in one piece.",
        "unusable": f"{free} was free in all, but the request could not use what belonged to "
        "another stream or pool, or what max_split_size_mb kept whole.",
        "limit": f"The device itself had {size(oom.device_free_bytes)} free, so a limit such as "
        "torch.cuda.set_per_process_memory_fraction() may have refused it.",
    }
    return f"{what} {why[oom.cause]}"


def _is_fragmented(device: SnapshotDevice) -> bool:
    """Only the peak can show it: at other times, the gaps may be just what the next step needs."""
    if device.peak is None:
        return False
    wasted = device.peak.fragmented_bytes - device.peak.private_free_bytes
    return wasted >= max(_FRAGMENTED_BYTES, _FRAGMENTED_SHARE * device.peak.reserved_bytes)


def _advice(device: SnapshotDevice) -> Iterator[str]:
    cause = device.ooms[-1].cause if device.ooms else None
    is_fragmented = cause == "fragmentation" if cause else _is_fragmented(device)
    if pile := _pile(device):
        yield f"Check what keeps the tensors of {place_of(pile.file or '', pile.line or 0)} alive."
    if is_fragmented and not device.has_expandable_segments:
        yield _EXPANDABLE
    if cause == "full":
        main = (x.kind for x in device.kinds if x.share >= _MAIN_SHARE)
        yield from (_TO_SHRINK[kind] for kind in main if kind in _TO_SHRINK)
    if device.entries <= 1:
        yield f"To see the peak, call {_RECORD} before the model is made, and dump again."


def _notes(devices: list[SnapshotDevice]) -> Iterator[str]:
    lines = [line for each in devices for line in each.lines]
    without = sum(x.size_bytes for x in lines if x.function == NO_STACK and x.file is None)
    if without and without >= _NOTED_SHARE * sum(x.size_bytes for x in lines):
        yield (
            f"{size(without)} has no stack. A block has none if it was allocated before {_RECORD} "
            'was called, in an entry that max_entries dropped, or by a backward pass with stacks="'
            'python".'
        )
    if any(x.kind != "unknown" for x in lines):
        yield _INFERRED
    yield "Memory outside torch's allocator, such as the CUDA context's and NCCL's, is not counted."
