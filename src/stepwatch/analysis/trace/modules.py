"""Time, FLOPs and memory for each module, forward and backward."""

import numpy as np
from msgspec.structs import replace

from stepwatch.analysis.schema.trace import Module
from stepwatch.analysis.trace.host import HostTree
from stepwatch.analysis.trace.trace_data import TraceData
from stepwatch.analysis.trace.tree import Amounts, Mask, Tree, sum_by
from stepwatch.traces.columns import Ints, Ranges


def module_table(trace: TraceData) -> list[Module]:
    host, callers = trace.host, trace.callers
    if not len(calls := callers.module_calls):
        return []
    path_of_row, parents, ranges = callers.modules().of_row, calls.parents, calls.tree.rows
    in_backward = host.node[:-1] >= 0

    def with_inner(own: Ints) -> list[int]:
        sums: list[int] = own.tolist()
        for path in range(len(sums) - 1, 0, -1):  # a parent has a lower number
            sums[parents[path]] += sums[path]
        return sums

    def summed(amounts: Amounts | None, rows: Mask | None = None) -> list[int | None]:
        if amounts is None:
            return [None] * len(parents)
        values = amounts.values if rows is None else amounts.values * rows[amounts.rows]
        return list(with_inner(sum_by(path_of_row[amounts.rows], values, len(parents))))

    # A call that recomputes a checkpointed block belongs to the backward pass.
    row_of_call = host.tree.around(ranges.thread, ranges.start_ns)
    is_forward = host.node[row_of_call] < 0
    path_of_call = calls.of_call[:-1][is_forward]
    counts = sum_by(path_of_call, 1, len(parents)).tolist()
    forward_ns = sum_by(
        path_of_call, (ranges.end_ns - ranges.start_ns)[is_forward], len(parents)
    ).tolist()
    own_ns = sum_by(path_of_row[in_backward], host.tree.self_ns[in_backward], len(parents))
    if not is_forward.all():
        # Its time outside any operator is so far that of the node which happened to need it.
        python_ns = _outside_operators(host, calls.tree)[~is_forward]
        own_ns += sum_by(calls.of_call[:-1][~is_forward], python_ns, len(parents))
        own_ns -= sum_by(path_of_row[row_of_call[~is_forward]], python_ns, len(parents))
    backward_ns = with_inner(np.maximum(0, own_ns))
    on_device = [summed(trace.device_time, rows) for rows in (~in_backward, in_backward)]
    counted, unknown = map(summed, trace.flops or (None, None))
    memory = summed(trace.memory(on_device=True) or trace.memory(on_device=False), ~in_backward)

    table = []
    for path in range(1, len(parents)):
        forward, backward = (None if (ns := x[path]) is None else ns / 1e9 for x in on_device)
        table.append(
            Module(
                path=calls.paths[path],
                parent=calls.paths[parents[path]] or None,
                calls=counts[path],
                forward_s=forward_ns[path] / 1e9,
                backward_s=backward_ns[path] / 1e9,
                self_s=0,
                forward_device_s=forward,
                backward_device_s=backward,
                flops=None if unknown[path] else counted[path],
                memory_bytes=memory[path],
            )
        )
    self_s = [0.0, *(each.cost_s for each in table)]
    for module, parent in zip(table, parents[1:], strict=True):
        self_s[parent] -= module.cost_s
    return in_tree_order(
        [replace(x, self_s=max(0.0, s)) for x, s in zip(table, self_s[1:], strict=True)]
    )


def _outside_operators(host: HostTree, calls: Tree[Ranges]) -> Ints:
    rows = host.rows
    call = calls.around(rows.thread, rows.start_ns)
    is_top = (call >= 0) & (rows.start_ns[host.tree.parent] < calls.start[call])
    inside_ns = sum_by(call[is_top], (rows.end_ns - rows.start_ns)[is_top], len(calls))
    outside_ns: Ints = np.maximum(0, calls.self_ns - inside_ns)
    return outside_ns


def in_tree_order(modules: list[Module]) -> list[Module]:
    """The modules with each before those inside it, and the slowest of those first."""
    inner: dict[str | None, list[Module]] = {}
    for module in sorted(modules, key=lambda each: each.cost_s):
        inner.setdefault(module.parent, []).append(module)
    ordered, waiting = [], inner.pop(None, [])
    while waiting:
        ordered.append(module := waiting.pop())
        waiting += inner.pop(module.path, [])
    return ordered
