"""A trace's steps, and the phase that the training thread was in at each moment."""

import numpy as np

from stepwatch.analysis.traces.host import Host
from stepwatch.analysis.traces.intervals import FOREVER, NEVER, Intervals
from stepwatch.analysis.traces.tree import Mask, Rows
from stepwatch.store.rows import (
    BACKWARD,
    CHECKPOINT,
    COMPILE,
    DATA,
    FORWARD,
    GC,
    OPTIMIZER,
    OTHER,
    PHASES,
    SYNC,
)
from stepwatch.traces.columns import Ids, Ints, Kind
from stepwatch.traces.labels import STEP

FETCH = r"enumerate\(Data|\[pl\]\[profile\].*(dataloader_next|get_train_batch)"
UPDATE = r"Optimizer\.step#"
HOST_COLLECTIVE = r"(gloo|mpi):\w"

_COMPILING = r".* \(dynamo_timed\)$"
_SAVING = r"(.*/)?(torch/serialization|checkpoint/state_dict_saver)\.py\(\d+\): save$"
_COLLECTING = r"Python GC$"
_END_OF_DDP_PASS = r"torch\.distributed\.ddp\.reducer::"


class Timeline:
    def __init__(self, host: Host) -> None:
        self._host = host
        marks = np.flatnonzero(host.labelled(_whole(STEP.pattern))[host.rows.label])
        marks = marks[np.argsort(host.rows.start_ns[marks], kind="stable")]
        self.step_numbers = [
            int(host.labels[x].name.partition("#")[2]) for x in host.rows.label[marks]
        ]
        self.step_start, self.step_end = host.rows.start_ns[marks], host.rows.end_ns[marks]
        self.thread = self._training_thread(marks)
        self._own_rows = host.tree.threads.get(self.thread, slice(0, 0))
        self.loop = host.during(marks) if len(marks) else self._extent()

        top = host.top_operators
        self._operators = top[(top >= self._own_rows.start) & (top < self._own_rows.stop)]
        self._is_node: Mask = host.node[top] == top
        self.has_fetches = bool(self._during(FETCH))
        self.has_backward = bool(self._is_node.any())
        self.phases = self._phases()

    def own_rows(self, pattern: str) -> Rows:
        """The training thread's rows whose names start so."""
        labels = self._host.rows.label[self._own_rows]
        return np.flatnonzero(self._host.labelled(pattern)[labels]) + self._own_rows.start

    def step_at(self, times: Ints) -> Ids:
        """The index of the step at each moment, or -1."""
        at = np.searchsorted(self.step_start, times, "right") - 1
        is_inside = times < np.append(self.step_end, -FOREVER)[at]
        return np.where(is_inside, at, -1).astype(np.int32)

    def _training_thread(self, marks: Rows) -> int:
        host = self._host
        outside_backward = host.node[:-1] < 0
        outside_backward[marks] = False
        calls = np.bincount(host.rows.thread[outside_backward & ~host.named("", Kind.RUNTIME)])
        for threads in (host.rows.thread[marks], host.rows.thread[host.named(UPDATE)]):
            thread = int(np.bincount(threads).argmax()) if len(threads) else len(calls)
            if calls[thread : thread + 1].any():
                return thread
        return int(calls.argmax()) if len(calls) else int(host.rows.thread[marks].max(initial=-1))

    def _extent(self) -> Intervals:
        rows = self._host.rows
        if self.thread < 0:
            return NEVER
        is_call = ~self._host.named("", Kind.RUNTIME)
        start_ns = rows.start_ns.min(where=is_call, initial=FOREVER)
        return Intervals.between(start_ns, rows.end_ns.max(where=is_call, initial=-FOREVER))

    def _during(self, pattern: str) -> Intervals:
        return self._host.during(self.own_rows(pattern))

    def _in_frames(self, pattern: str) -> Intervals:
        frames = self._host.columns.frames
        mask = self._host.labelled(pattern, Kind.FRAME)[frames.label]
        mask &= frames.thread == self.thread
        return Intervals.of(frames.start_ns[mask], frames.end_ns[mask])

    def _phases(self) -> list[Intervals]:
        data, updates = self._during(FETCH), self._during(UPDATE)
        checkpoint = self._in_frames(_SAVING)
        backward = self._backward_passes(data, updates)
        optimizer = _after_closures(updates, backward)
        claims = {
            GC: self._during(_COLLECTING) | self._in_frames(_COLLECTING),
            COMPILE: self._during(_COMPILING),
            CHECKPOINT: checkpoint,
            DATA: data,
            SYNC: self._waits_for_ranks(),
            BACKWARD: backward,
            OPTIMIZER: optimizer,
            FORWARD: self._leading_up_to(backward, data | optimizer | checkpoint | backward),
            OTHER: self.loop,
        }
        phases, left = [NEVER] * len(PHASES), self.loop
        for phase, claim in claims.items():  # the earlier claim wins
            phases[phase], left = left & claim, left - claim
        return phases

    def _backward_passes(self, data: Intervals, updates: Intervals) -> Intervals:
        """Nodes, on any thread, with nothing else of the training thread's between them."""
        host = self._host
        nodes = host.during(host.top_operators[self._is_node])
        if not nodes:
            return nodes
        others = self._operators[host.node[self._operators] < 0]
        breaks = [host.rows.start_ns[others], data.start, updates.start, self.step_start]
        breaks_ns = np.sort(np.concatenate(breaks))
        is_joined = np.searchsorted(breaks_ns, nodes.end[:-1]) == np.searchsorted(
            breaks_ns, nodes.start[1:], "right"
        )
        passes = nodes | Intervals.of(nodes.end[:-1][is_joined], nodes.start[1:][is_joined])
        closing = host.during(host.named(_END_OF_DDP_PASS))
        of_pass = np.searchsorted(passes.start, closing.start, "right") - 1
        return passes | Intervals.of(passes.start[of_pass[of_pass >= 0]], closing.end[of_pass >= 0])

    def _leading_up_to(self, backward: Intervals, others: Intervals) -> Intervals:
        if not backward:
            return self.loop  # inference
        edges = np.sort(np.concatenate([[-FOREVER], others.end, self.step_start]))
        since = edges[np.searchsorted(edges, backward.start, "right") - 1]
        return Intervals.of(since, backward.start)

    def _waits_for_ranks(self) -> Intervals:
        """From the thread's last operator to the end of a collective that runs on the host."""
        host = self._host
        is_collective = host.named(HOST_COLLECTIVE, Kind.ANNOTATION)
        if not is_collective.any():
            return NEVER
        free = host.during(is_collective) - host.during(self._operators)
        ends = np.append(-FOREVER, np.sort(host.rows.end_ns[is_collective]))
        return Intervals.of(free.start, ends[np.searchsorted(ends, free.end, "right") - 1])

    def outside_operators(self) -> Intervals:
        """Where the thread ran Python or waited, in the phases that are meant to compute."""
        computing = self.phases[FORWARD] | self.phases[OPTIMIZER] | self.phases[OTHER]
        return computing - self._host.during(self._operators)


def _after_closures(updates: Intervals, backward: Intervals) -> Intervals:
    last_pass_end = np.append(-FOREVER, backward.end)[
        np.searchsorted(backward.end, updates.end, "right")
    ]
    return Intervals.of(np.maximum(updates.start, last_pass_end), updates.end)


def _whole(pattern: str) -> str:
    return rf"(?:{pattern})\Z"
