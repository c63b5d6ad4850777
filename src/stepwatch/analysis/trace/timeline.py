"""A trace's steps, and the phase that the training thread was in at each moment."""

import numpy as np
from numpy.typing import NDArray

from stepwatch.analysis.trace.exposure import on_the_host
from stepwatch.analysis.trace.host import HostTree
from stepwatch.analysis.trace.intervals import FOREVER, NEVER, Intervals
from stepwatch.analysis.trace.tree import Mask, Rows, sum_by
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
from stepwatch.store.trace_names import FETCH_NAME
from stepwatch.traces.columns import EventKind, Ids, Ints
from stepwatch.traces.labels import STEP

FETCH = rf"enumerate\(Data|{FETCH_NAME}$|\[pl\]\[profile\].*(dataloader_next|get_train_batch)"
UPDATE = r"Optimizer\.step#"

_COMPILING = r".* \(dynamo_timed\)$"
_SAVING = r"(.*/)?(torch/serialization|checkpoint/state_dict_saver)\.py\(\d+\): save$"
_COLLECTING = r"Python GC$"
_END_OF_DDP_PASS = r"torch\.distributed\.ddp\.reducer::"


class TraceTimeline:
    """A trace's steps, its training thread, and the moments that belong to each phase."""

    def __init__(self, host: HostTree) -> None:
        self._host = host
        marks = np.flatnonzero(host.named(rf"{STEP.pattern}\Z"))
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

    def step_phase_s(self) -> NDArray[np.float64]:
        """The time in each phase, with a row for each step."""
        return np.array([x.ns_within(self.step_start, self.step_end) for x in self.phases]).T / 1e9

    def _training_thread(self, marks: Rows) -> int:
        host = self._host
        outside_backward = host.node[:-1] < 0
        outside_backward[marks] = False
        calls = np.bincount(host.rows.thread[outside_backward & ~host.named("", EventKind.RUNTIME)])
        for threads in (host.rows.thread[marks], host.rows.thread[host.named(UPDATE)]):
            thread = int(np.bincount(threads).argmax()) if len(threads) else len(calls)
            if calls[thread : thread + 1].any():
                return thread
        return int(calls.argmax()) if len(calls) else int(host.rows.thread[marks].max(initial=-1))

    def _extent(self) -> Intervals:
        rows = self._host.rows
        if self.thread < 0:
            return NEVER
        is_call = ~self._host.named("", EventKind.RUNTIME)
        start_ns = rows.start_ns.min(where=is_call, initial=FOREVER)
        return Intervals.between(start_ns, rows.end_ns.max(where=is_call, initial=-FOREVER))

    def _during(self, pattern: str) -> Intervals:
        return self._host.during(self.own_rows(pattern))

    def _in_frames(self, pattern: str) -> Intervals:
        frames = self._host.columns.frames
        mask = self._host.labelled(pattern, EventKind.FRAME)[frames.label]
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
            SYNC: on_the_host(self._host, self._operators),
            BACKWARD: backward,
            OPTIMIZER: optimizer,
            FORWARD: self._forward(backward, data, optimizer | checkpoint),
            OTHER: self.loop,
        }
        phases, left = [NEVER] * len(PHASES), self.loop
        for phase, claim in claims.items():  # the earlier claim wins
            phases[phase], left = left & claim, left - claim
        return phases

    def _backward_passes(self, data: Intervals, updates: Intervals) -> Intervals:
        """The backward nodes, joined where the training thread ran nothing between them."""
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

    def _forward(self, backward: Intervals, data: Intervals, others: Intervals) -> Intervals:
        if not backward:
            return self.loop  # inference
        rows, others = self._host.rows, others | data | backward
        recorded_ns = rows.start_ns[self._own_rows][rows.sequence[self._own_rows] > 0]

        def for_autograd(start: Ints, end: Ints) -> Ints:
            return np.searchsorted(recorded_ns, end) - np.searchsorted(recorded_ns, start)

        since = _latest(others.end, backward.start)
        mark = np.maximum(since, _latest(self.step_start, backward.start))
        # Lightning ends its steps between the forward pass and the backward one.
        is_after_forward = for_autograd(since, mark) > for_autograd(mark, backward.start)
        forward = Intervals.of(np.where(is_after_forward, since, mark), backward.start)
        if data and data.end[-1] == others.end[-1] and (recorded_ns > data.end[-1]).any():
            forward |= Intervals.between(data.end[-1], FOREVER)  # whose backward pass came too late
        return forward

    def main_operator(self, during: Intervals) -> str | None:
        """The operator that the training thread is in for most of this time, if there is one."""
        host, rows = self._host, self._operators
        within_ns = during.ns_within(host.rows.start_ns[rows], host.rows.end_ns[rows])
        by_label = sum_by(host.rows.label[rows], within_ns, len(host.labels))
        return (
            host.name_of_label(int(by_label.argmax())) if 2 * by_label.max() > during.ns else None
        )

    def outside_operators(self) -> Intervals:
        """The time in which the thread ran Python or waited, in the phases that should compute."""
        computing = self.phases[FORWARD] | self.phases[OPTIMIZER] | self.phases[OTHER]
        return computing - self._host.during(self._operators)


def _after_closures(updates: Intervals, backward: Intervals) -> Intervals:
    return Intervals.of(np.maximum(updates.start, _latest(backward.end, updates.end)), updates.end)


def _latest(moments: Ints, until: Ints) -> Ints:
    latest: Ints = np.append(-FOREVER, moments)[np.searchsorted(moments, until, "right")]
    return latest
