"""Infers what each block holds, from the stacks that allocated and freed it and from its life.

A snapshot says nothing of tensors. Where the evidence fits two kinds, the answer is "unknown".
"""

from collections.abc import Iterator

from stepwatch.analysis.schema.snapshot import MemoryKind
from stepwatch.analysis.snapshot.origins import Doing, Origin, Origins
from stepwatch.analysis.snapshot.replay import BEFORE_HISTORY, NEVER, BlockLife
from stepwatch.snapshots.contents import TraceEntry

_CATEGORIES: dict[str, MemoryKind] = {  # torch.profiler's
    "parameter": "parameters",
    "gradient": "gradients",
    "optimizer_state": "optimizer_state",
    "activation": "activations",
    "input": "other",
    "temporary": "other",
    "autograd_detail": "other",
}
_BY_STACK_ALONE: dict[Doing, MemoryKind] = {
    Doing.MAKING_WEIGHTS: "parameters",
    Doing.MAKING_STATE: "optimizer_state",
    Doing.BUFFERING: "other",
    Doing.CONSTRUCTING: "unknown",
    Doing.NO_STACK: "unknown",
}
_UPDATE = (Doing.UPDATING, Doing.MAKING_STATE)


class _NextAllocation:
    """Finds the next allocation by code that was doing one of some things.

    It is asked about moments in rising order, and so reads each stack once at most.
    """

    def __init__(self, entries: list[TraceEntry], origins: Origins, *doings: Doing) -> None:
        self._entries, self._origins, self._doings = entries, origins, doings
        self._found = BEFORE_HISTORY

    def after(self, moment: int) -> int:
        if self._found <= moment:
            later = range(moment + 1, len(self._entries))
            self._found = next(filter(self._fits, later), NEVER)
        return self._found

    def _fits(self, at: int) -> bool:
        if self._entries[at].action != "alloc":
            return False
        origin = self._origins(self._entries[at].frames)
        return (Doing.BACKWARD if origin.in_backward else origin.doing) in self._doings


class BlockKinds:
    """Gives the blocks of one device their kinds."""

    def __init__(self, entries: list[TraceEntry], origins: Origins, last_oom_at: int) -> None:
        self._entries, self._origins, self._last_oom_at = entries, origins, last_oom_at
        self._next_update = _NextAllocation(entries, origins, *_UPDATE)
        self._end_of_backward = _NextAllocation(entries, origins, Doing.FORWARD, *_UPDATE)
        self._end_of_update = _NextAllocation(entries, origins, Doing.FORWARD, Doing.BACKWARD)
        self._last_in_backward: dict[int, int] = {}  # by the end of the pass

    def of(self, blocks: list[BlockLife]) -> Iterator[tuple[BlockLife, Origin, MemoryKind]]:
        for block in sorted(blocks, key=lambda x: x.allocated_at):
            origin = self._origins(block.frames)
            yield block, origin, self._kind(block, origin)

    def _kind(self, block: BlockLife, made: Origin) -> MemoryKind:
        if block.category in _CATEGORIES:
            return _CATEGORIES[block.category]
        freed = self._origins(self._freeing_frames(block))
        if freed.doing == Doing.ZEROING:
            return "gradients"
        if made.doing in _BY_STACK_ALONE:
            return _BY_STACK_ALONE[made.doing]
        if made.doing == Doing.BACKWARD:
            return self._from_backward(block, freed)
        if made.doing == Doing.UPDATING:
            return self._from_update(block, freed)
        if made.doing == Doing.FORWARD:
            # Only C++ frames tell cuBLAS's workspace from an output that the script has kept.
            is_kept = block.freed_at == NEVER and not made.has_native_frames
            is_old = is_kept and self._next_update.after(block.allocated_at) < NEVER
            return "unknown" if is_old else "activations"
        return "activations" if freed.in_backward else "other"

    def _freeing_frames(self, block: BlockLife) -> object:
        """None if they were not recorded, where torch repeats those of the allocation."""
        frames = self._entries[block.freed_at].frames if block.freed_at < NEVER else None
        return None if frames is block.frames else frames

    def _from_backward(self, block: BlockLife, freed: Origin) -> MemoryKind:
        """A gradient is what outlives the backward pass that made it."""
        end = self._end_of_backward.after(block.allocated_at)
        if end < block.freed_at:
            return "gradients"
        if block.freed_at == NEVER:
            return "unknown" if self._may_be_cut_off(block) else "gradients"
        if freed.doing != Doing.NO_STACK:
            return "other" if freed.in_backward or not freed.where else "gradients"
        return "other" if block.freed_at < self._last_backward_allocation(end) else "unknown"

    def _from_update(self, block: BlockLife, freed: Origin) -> MemoryKind:
        """An optimizer's state is what outlives the step that made it."""
        if self._end_of_update.after(block.allocated_at) < block.freed_at:
            return "optimizer_state"
        if block.freed_at == NEVER:
            return "unknown" if self._may_be_cut_off(block) else "optimizer_state"
        return "other" if freed.doing in (*_UPDATE, Doing.NO_STACK) else "unknown"

    def _may_be_cut_off(self, block: BlockLife) -> bool:
        """Whether a failure may have stopped its pass, and left temporaries alive."""
        return block.allocated_at < self._last_oom_at

    def _last_backward_allocation(self, end: int) -> int:
        if end not in self._last_in_backward:
            earlier = range(min(end, len(self._entries)) - 1, BEFORE_HISTORY, -1)
            found = (
                at
                for at in earlier
                if self._entries[at].action == "alloc"
                and self._origins(self._entries[at].frames).in_backward
            )
            self._last_in_backward[end] = next(found, BEFORE_HISTORY)
        return self._last_in_backward[end]
