"""The words on a failure and on memory that the terminal and the page have in common."""

from stepwatch.analysis.naming import located
from stepwatch.analysis.schema.parts import MemorySummary
from stepwatch.analysis.schema.run import RunReport
from stepwatch.system.units import figure, size

_FAR_MORE = 100  # times the batch, beyond which no figure is worth giving


def failure_place(report: RunReport) -> str:
    if not (failure := report.failure):
        return ""
    has_ranks = failure.rank is not None and (report.ranks > 1 or failure.rank)
    step = "before the first step" * (failure.where is not None)
    if failure.step is not None:  # a process that is killed is last seen a little earlier
        is_exact = not (failure.type.startswith("SIG") or failure.type == "Killed")
        step = f"in step {failure.step:,}" + " or soon after" * (not is_exact)
    parts = [
        f"on rank {failure.rank}" * bool(has_ranks),
        step,
        f"in {failure.phase}" * bool(failure.phase),
        f"at {located(failure.where)}" if failure.where else "",
    ]
    text = ", ".join(filter(None, parts))
    return text[:1].upper() + text[1:]


def peak_in_words(memory: MemorySummary) -> str:
    phase = f", in {memory.peak_phase}" * bool(memory.peak_phase)
    # Files that are mapped count in the peak, and a cgroup may not be charged for them.
    limit_bytes = memory.limit_bytes or 0
    limit = f" of {size(limit_bytes)}" * (limit_bytes >= memory.peak_bytes)
    kind = f" ({memory.limit})" * bool(limit and memory.limit not in ("device", "machine"))
    return f"peak {size(memory.peak_bytes)}{limit}{kind} on the {memory.on}{phase}"


def memory_parts(memory: MemorySummary) -> dict[str, int]:
    parts = {
        "parameters": memory.parameter_bytes,
        "gradients": memory.gradient_bytes,
        "optimizer state": memory.optimizer_bytes,
        "activations": memory.activation_bytes,
        "the rest": memory.other_bytes,
        "allocator's slack": memory.slack_bytes,
    }
    return {name: size_bytes for name, size_bytes in parts.items() if size_bytes}


def fitting_batch(memory: MemorySummary) -> str:
    if not (times := memory.batch_times):
        return ""
    if times > _FAR_MORE:
        return f"a batch over {_FAR_MORE} times as large would fit"
    if memory.largest_batch and memory.batch_size:
        if memory.largest_batch <= memory.batch_size:
            return f"a batch much above {memory.batch_size:,} would not fit"
        return f"a batch of about {memory.largest_batch:,} would fit, against {memory.batch_size:,}"
    return f"a batch about {figure(times)} times as large would fit"
