"""The host's events, nested, and what their names say about them."""

import re
from functools import cached_property

import numpy as np

from stepwatch.analysis.schema.trace import ANY_STEP
from stepwatch.analysis.trace.intervals import Intervals
from stepwatch.analysis.trace.tree import Mask, Rows, Tree
from stepwatch.traces.columns import EventKind, Ids, Ranges, TraceColumns
from stepwatch.traces.labels import STEP

_OLD_NODE = r"torch::autograd::|\w+Backward\d*$"  # before the engine had ranges of its own
_ENGINE_PREFIX = "autograd::engine::evaluate_function: "


class HostTree:
    """The host's operators, annotations and runtime calls, nested, and searchable by name."""

    def __init__(self, columns: TraceColumns) -> None:
        self.columns, self.labels = columns, columns.labels
        self.kind_of_label = np.array([each.kind for each in self.labels], np.int8)
        self.tree = Tree(columns.host, self.kind_of_label)
        self.rows = columns.host

    def labelled(self, pattern: str | re.Pattern[str] = "", *kinds: EventKind) -> Mask:
        """For each label, whether its name starts so and it is of one of these kinds, if any."""
        match = re.compile(pattern).match
        is_wanted = [(not kinds or x.kind in kinds) and bool(match(x.name)) for x in self.labels]
        return np.array(is_wanted, bool)

    def named(self, pattern: str | re.Pattern[str] = "", *kinds: EventKind) -> Mask:
        """For each row, whether its name starts so and it is of one of these kinds, if any."""
        return self.labelled(pattern, *kinds)[self.rows.label]

    def during(self, rows: Rows | Mask, bridging_ns: int = 0) -> Intervals:
        return Intervals.of(self.rows.start_ns[rows], self.rows.end_ns[rows], bridging_ns)

    def name_of(self, row: int) -> str:
        return self.name_of_label(int(self.rows.label[row]))

    def name_of_label(self, label: int) -> str:
        name = self.labels[label].name
        return ANY_STEP if STEP.fullmatch(name) else name

    def short_name_of(self, row: int) -> str:
        return self.name_of(row).removeprefix(_ENGINE_PREFIX)

    @cached_property
    def frames(self) -> Tree[Ranges]:
        return Tree(self.columns.frames)

    @cached_property
    def node(self) -> Ids:
        """The node of the backward graph that each row runs in."""
        return self.tree.outermost(self._is_node())

    def inner_node(self) -> Ids:
        """As `node`, but the innermost, where a checkpointed block runs its own backward pass."""
        return self.tree.nearest(self._is_node()) if self._has_engine_ranges() else self.node

    def _has_engine_ranges(self) -> bool:
        return bool(self.labelled(_ENGINE_PREFIX, EventKind.OPERATOR).any())

    def _is_node(self) -> Mask:
        return self.named(
            _ENGINE_PREFIX if self._has_engine_ranges() else _OLD_NODE, EventKind.OPERATOR
        )

    @cached_property
    def top_operators(self) -> Ids:
        """The rows of operators that no other operator called."""
        is_top = self.tree.top_level(self.named("", EventKind.OPERATOR))
        return np.flatnonzero(is_top).astype(np.int32)

    def called_operator(self, rows: Rows) -> Ids:
        """The operator that the script or autograd called, and that led to each of these rows."""
        is_plain = self.named(r"(?!Torch-Compiled|CompiledFunction|##)", EventKind.OPERATOR)
        found = self.tree.outermost(is_plain)[rows]
        return np.where(found >= 0, found, rows).astype(np.int32)

    def origin(self) -> Ids:
        """For a row of the backward pass, the operator whose gradient it computes; else itself."""
        sequence, outer, node = self.rows.sequence, self.node[:-1], self.inner_node()[:-1]
        origin = np.arange(len(node), dtype=np.int32)
        nodes = np.flatnonzero(node == origin)
        is_forward = (sequence > 0) & ((node < 0) | (sequence != sequence[node]))
        forward = np.flatnonzero(is_forward).astype(np.int32)
        # A nested pass is of what its own node has recomputed, which may number itself anew.
        keys = (outer[forward].astype(np.int64) + 1) << 32 | sequence[forward]
        within = np.where(outer[nodes] == nodes, -1, outer[nodes]).astype(np.int64)
        # Operators that make no node share their number with the next that does.
        order = np.lexsort((self.rows.start_ns[forward], keys))
        origin[nodes] = last_with(keys[order], forward[order], (within + 1) << 32 | sequence[nodes])
        origin[node >= 0] = origin[node[node >= 0]]
        return origin


def last_with(keys: Rows, rows: Rows, wanted: Rows) -> Ids:
    """For each wanted key the last of `rows` that has it, or -1. `keys` are theirs, sorted."""
    if not len(keys):
        return np.full(len(wanted), -1, np.int32)
    at = np.searchsorted(keys, wanted, "right") - 1
    return np.where(keys[at] == wanted, rows[at], -1).astype(np.int32)
