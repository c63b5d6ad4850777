"""Divides the host's time by whether the device had a backlog meanwhile, sample by sample."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stepwatch.analysis.run.device.timeline import DeviceTimeline
from stepwatch.analysis.run.loop import Floats, Loop, Mask, ratio
from stepwatch.analysis.run.samples import Indices, Samples
from stepwatch.analysis.run.steps import warmup_count
from stepwatch.analysis.stacks import Stack
from stepwatch.store.rows import PHASES

_EXPOSED, _DRAINING, _BEHIND = range(3)
_MIN_PLACED_SAMPLES = 3  # of a stack in timed steps, for its other samples to go by them


@dataclass(frozen=True)
class HostCover:
    """The host's time, split by whether the device's backlog of earlier work covered it.

    Each column has a row for each sample, and then one for each phase, with the time that no sample
    stands for. The totals are exact, by the slices. Samples only say how each is divided.
    """

    samples: Samples
    phase: Indices
    exposed_s: Floats  # the device had passed all earlier work
    draining_s: Floats  # it was busy with a backlog that it finished in that slice
    behind_s: Floats  # or with a longer one
    before_end_s: Floats  # of its slice. NaN outside the timed steps

    def rows(self, mask: Mask) -> Mask:
        """A mask over the samples, as one over all rows."""
        return np.concatenate([mask, np.zeros(len(PHASES), bool)])

    def where(self, test: Callable[[Stack], object]) -> Mask:
        return self.rows(self.samples.where(test))

    @property
    def host_s(self) -> Floats:
        return self.exposed_s + self.draining_s + self.behind_s

    @property
    def is_unsampled(self) -> Mask:
        return np.arange(len(self.phase)) >= len(self.samples)

    def by_phase(self, seconds: Floats) -> Floats:
        return np.bincount(self.phase, seconds, len(PHASES)).astype(np.float64)

    def by_line(self, seconds: Floats) -> Floats:
        """For each row, the total of those in its phase with the same innermost line."""
        leaves: dict[object, int] = {}
        numbers = [
            leaves.setdefault(x.frames and x.frames[-1][:2], len(leaves))
            for x in self.samples.stacks
        ]
        leaf = np.append(
            np.array(numbers, np.intp)[self.samples.stack], [len(leaves)] * len(PHASES)
        )
        cell = leaf * len(PHASES) + self.phase
        totals: Floats = np.bincount(cell, seconds)[cell].astype(np.float64)
        return totals


def cover_of(timeline: DeviceTimeline, loop: Loop, samples: Samples, is_read: Mask) -> HostCover:
    """Divide a loop's time. `is_read` marks the samples in calls that wait for the device."""
    slices = timeline.slices
    host_s = np.maximum(0, loop.phase_s - timeline.warmup_s)
    exposed_s = np.minimum(host_s, timeline.by_phase(slices.exposed_s) + timeline.pause_s)
    covered_s = slices.host_s - slices.exposed_s
    drains = ratio(timeline.by_phase(covered_s * slices.drains), timeline.by_phase(covered_s))
    totals_s = np.array(
        [exposed_s, (host_s - exposed_s) * drains, (host_s - exposed_s) * (1 - drains)]
    )

    at = np.maximum(0, np.searchsorted(slices.start_ns, samples.time_ns, side="right") - 1)
    into_s = (samples.time_ns - slices.start_ns[at]) / 1e9
    is_placed = (into_s >= 0) & (into_s < slices.host_s[at]) & (slices.phase[at] == samples.phase)
    is_placed &= timeline.knows_backlog
    group = np.where(slices.drains[at], _DRAINING, _BEHIND)
    group[into_s >= slices.backlog_s[at]] = _EXPOSED

    # The others go by the timed ones with the same stack, or else by their phase as a whole.
    shares = ratio(totals_s, host_s).T[samples.phase]
    shares[is_read & (shares[:, _EXPOSED] < 1), _EXPOSED] = 0
    _, kind = np.unique(samples.stack * len(PHASES) + samples.phase, return_inverse=True)
    counts = np.zeros((len(samples), 3))
    np.add.at(counts, (kind[is_placed], group[is_placed]), 1)
    is_known = counts.sum(axis=1)[kind] >= _MIN_PLACED_SAMPLES
    shares[is_known] = counts[kind[is_known]]
    shares[is_placed] = np.eye(3)[group[is_placed]]
    is_warming = (samples.step >= 0) & (samples.step < warmup_count(loop))
    weight_s = np.where(is_warming, 0, samples.weight_s)
    parts_s = ratio(shares.T, shares.sum(axis=1)) * weight_s

    sampled_s = np.array([np.bincount(samples.phase, x, len(PHASES)) for x in parts_s], np.float64)
    parts_s *= ratio(totals_s, sampled_s)[:, samples.phase]
    parts_s = np.concatenate([parts_s, np.where(sampled_s > 0, 0, totals_s)], axis=1)
    before_end_s = np.where(is_placed, slices.host_s[at] - into_s, np.nan)
    return HostCover(
        samples,
        np.concatenate([samples.phase, np.arange(len(PHASES))]).astype(np.intp),
        parts_s[_EXPOSED],
        parts_s[_DRAINING],
        parts_s[_BEHIND],
        np.append(before_end_s, np.full(len(PHASES), np.nan)),
    )
