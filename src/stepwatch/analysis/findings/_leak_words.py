"""The evidence and the advice on a leak, for a run that goes on and for one that died of it."""

from stepwatch.analysis.findings._advice import Advice, Suggestion, edit, manual
from stepwatch.analysis.findings._kind import Cause
from stepwatch.analysis.naming import place_of
from stepwatch.analysis.run.memory.leaks import Copying, Leak
from stepwatch.analysis.schema.parts import Where
from stepwatch.store.memory_records import HolderRecord, LimitKind, MemoryLimit
from stepwatch.store.model_records import SourceLine
from stepwatch.system.units import counted, listed, size

_MEMORIES = {
    "host": "This process's memory",
    "workers": "A loader worker's memory",
    "device": "The device's memory",
}
_CONTENTS = {
    "tensors": "tensors",
    "views": "tensors, through small views,",
    "graphs": "tensors with their autograd graphs",
    "arrays": "arrays",
    "objects": "Python objects",
}
_LIMITS: dict[LimitKind, str] = {
    "machine": "the machine's {}",
    "cgroup": "the cgroup's limit of {}",
    "address space": "the {} limit on address space (ulimit -v)",
    "data size": "the {} limit on data (ulimit -d)",
    "device": "the device's {}",
    "device fraction": "the {} that set_per_process_memory_fraction allows",
    "shared": "the {} of /dev/shm",
}


def limit_in_words(limit: MemoryLimit) -> str:
    return _LIMITS[limit.kind].format(size(limit.size_bytes))


def where_of(place: SourceLine | None) -> Where | None:
    return Where(place.function, place.file, place.line) if place else None


def cause_of_leak(leak: Leak, rank: int | None, before: str = "", after: str = "") -> Cause:
    holder = leak.holders[0] if leak.holders else None
    return Cause(
        where_of(holder.place) if holder else None,
        None,
        " ".join(filter(None, [before, _growth(leak), _holding(leak), after])),
        _advice(leak, holder),
        rank,
        holder=holder.name if holder else None,
        since_step=leak.rise.since_step if leak.rise else None,
    )


def cause_of_copying(copying: Copying, rank: int | None, before: str = "") -> Cause:
    dataset, place = copying.dataset, copying.dataset.place
    made = f", set at {place_of(place.file, place.line)}," if place else ""
    evidence = (
        f"The loader's {counted(copying.workers, 'worker')} copied {size(copying.copied_bytes)} of "
        f"this process's memory. {dataset.name}{made} is {size(dataset.size_bytes)} of Python "
        "objects. Reading one changes its reference count, so each worker copies the page that it "
        f"is on: up to {size(dataset.size_bytes * copying.workers)} in all."
    )
    advice = f"Keep {dataset.name} in one NumPy array, tensor or Arrow table, and not as objects."
    evidence = f"{before} {evidence}".lstrip()
    return Cause(
        where_of(place), None, evidence, [edit(advice)], rank, holder=dataset.name, since_step=0
    )


def _growth(leak: Leak) -> str:
    if not (rise := leak.rise):
        return ""
    rate = f"{size(rise.bytes_per_s)} a second"
    if rise.bytes_per_step:
        since = f" from about step {rise.since_step:,}" * bool(rise.since_step)
        rate = f"{size(rise.bytes_per_step)} a step{since}"
    return f"{_MEMORIES[leak.memory]} grows by {rate}, and has reached {size(rise.size_bytes)}."


def _holding(leak: Leak) -> str:
    if not (leak.holders and leak.search):
        if leak.is_slack:
            return "Most of that has been freed, and malloc keeps it."
        if not leak.search:
            return ""
        if leak.search.is_complete:
            return "No variable was found to hold it. It may be in native code or another thread."
        return "Its holder was not found, but not every object could be searched."
    holder, *others = leak.holders
    place, contents = holder.place, _CONTENTS[holder.contents]
    if holder.growth == "cycle":
        cycle = f" {holder.cycle}" * bool(holder.cycle)
        made = f", made at {place_of(place.file, place.line)}," if place else ""
        return (
            f"The reference cycle{cycle}{made} keeps {holder.name} alive after its use: "
            f"{holder.items:,} of them, with {size(holder.size_bytes)}. Python's collector counts "
            "objects and not bytes, so it comes late."
        )
    when = f" at step {leak.search.level.step:,}" * (
        leak.memory != "workers" and bool(leak.search.level.step)
    )
    items = f" in {counted(holder.items, 'item')}" * bool(holder.items)
    at_least = "at least " * (holder.contents == "graphs")
    text = f"{holder.name} held {at_least}{size(holder.size_bytes)} of {contents}{items}{when}"
    text += f", and {place_of(place.file, place.line)} adds to it." if place else "."
    if others:
        text += f" {listed([x.name for x in others])} {'grow' if others[1:] else 'grows'} too."
    if holder.capacity_bytes:
        text += f" When it is full, it takes {size(holder.capacity_bytes)}."
    if leak.is_slack:
        text += " Small tensors that stay keep malloc from reusing the freed memory around them."
    return text


def _advice(leak: Leak, holder: HolderRecord | None) -> Advice:
    if not holder:
        return [_without_a_holder(leak)]
    name = holder.name
    if holder.growth == "cycle":
        return [
            edit("Break the cycle with a weak reference, or clear the link after use"),
            ", or ",
            edit("call gc.collect() every few steps."),
        ]
    if holder.capacity_bytes is not None:
        return [
            edit(
                f"Make {name} smaller, or store its items in a narrower type.", changes_results=True
            )
        ]
    if holder.owner == "metric":
        metric = name.rpartition(".")[0]
        return [edit(f"Call {metric}.reset() after each epoch, or use a metric of fixed size.")]
    if holder.owner == "hooks" and name.endswith("_hooks"):
        return [edit("Register the hook once, before the loop, or call remove() on its handle.")]
    if holder.owner == "cache":
        return [edit(f"Give the cache of {name} a maxsize.")]
    if holder.contents == "graphs":
        return [
            edit(f"Call .item() or .detach() on what goes into {name}, or use torch.no_grad().")
        ]
    if holder.contents == "views":
        return [edit(f"Call .clone() on what goes into {name}: a slice keeps the whole tensor.")]
    if leak.memory == "workers":
        return [edit(f"Bound {name}, or drop it: each worker fills a copy of its own.")]
    if leak.is_slack:
        return [
            edit(f"Keep Python numbers in {name}, with .item(), or fill one tensor made before.")
        ]
    moved = ", move them to the host with .cpu()" * (leak.memory == "device")
    return [edit(f"Keep only what is needed in {name}{moved}, or clear it once it has been used.")]


def _without_a_holder(leak: Leak) -> Suggestion:
    if leak.is_slack:
        return manual("Pad batches to a few fixed shapes, or preload jemalloc or tcmalloc.")
    if leak.search and leak.memory == "device":
        return manual(
            "Record a snapshot with torch.cuda.memory._record_memory_history(), and give it to "
            "`stepwatch report`."
        )
    if leak.search:
        return manual(
            "Close the files, figures and sessions that each step opens, or run memray --native."
        )
    if leak.memory == "workers":
        return edit("Look for a cache in the dataset, and keep its index in arrays, not in lists.")
    return edit(
        "Look for a list or dict that keeps each step's tensors. Keep loss.item(), not the loss, "
        "and no outputs or batches."
    )
