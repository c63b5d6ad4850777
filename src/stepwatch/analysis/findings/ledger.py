"""The loop's time that no finding has explained yet. It is why one cause gives one finding."""

import dataclasses
import math

import numpy as np

from stepwatch._units import duration
from stepwatch.analysis.activity import Activity
from stepwatch.analysis.judging import WORTH_A_FINDING
from stepwatch.analysis.loop import Floats, Mask
from stepwatch.analysis.one_offs import first_compiles_s, recompiles, worker_starts
from stepwatch.analysis.report import Finding, Where
from stepwatch.analysis.samples import Samples
from stepwatch.analysis.steps import warmup_count
from stepwatch.analysis.subject import Subject
from stepwatch.store.rows import (
    BACKWARD,
    COMPILE,
    DATA,
    FORWARD,
    GC,
    HOOKS,
    OPTIMIZER,
    OTHER,
    PHASES,
)

STEP_WORK = [DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER]

MIN_SAMPLES = 6  # behind a finding that rests on samples


class Ledger:
    def __init__(self, subject: Subject) -> None:
        loop = subject.loop
        self.subject, self.loop = subject, loop
        self.steps = len(loop.step_s)
        self.warmup = warmup_count(loop)
        self.step_s: Floats = loop.step_phase_ns.astype(np.float64) / 1e9
        self.left_s: Floats = loop.phase_s.copy()
        self.worker_starts = worker_starts(subject, self.step_s[:, DATA])
        self.recompiles = recompiles(subject)

        # What happens once is start-up, however large a part of a short run it is.
        for start in self.worker_starts[:1]:
            for step, seconds in start.items():
                self.take_from_step(step, DATA, seconds)
        typical_s = np.median(self.step_s[self.warmup :][:100], axis=0)
        for step in range(self.warmup):
            # A trainer that resumes reads past the batches that it has seen.
            for phase in (
                FORWARD,
                BACKWARD,
                OPTIMIZER,
                HOOKS,
                OTHER,
                *[DATA] * bool(subject.process.trainer),
            ):
                self.take_from_step(step, phase, self.step_s[step, phase] - typical_s[phase])
        self.left_s[COMPILE] -= min(
            self.left_s[COMPILE], first_compiles_s(subject, self.recompiles)
        )
        self.steady_s = float(self.left_s.sum())
        self.floor_s = WORTH_A_FINDING * self.steady_s

        samples = self.samples = dataclasses.replace(subject.samples)
        warming = (samples.step >= 0) & (samples.step < self.warmup)
        warming &= samples.in_phases(*STEP_WORK, HOOKS)
        samples.weight_s = np.where(warming, 0, samples.weight_s)
        samples.scale_to(self.left_s)
        self.activity = Activity(samples, loop, on_device=subject.device is not None)
        self.queued_s = subject.growth_in_loop("thread_queued_s") or 0.0  # waiting for a core
        self.exposure = _exposure(subject, samples, self.activity.syncing)
        self.explained_idle_s = 0.0
        self.notes: list[str] = []

    def take(self, mask: Mask, seconds: float = math.inf) -> float:
        """Take these samples' time, or as much of it as `seconds`. Return what that costs."""
        samples = self.samples
        total_s = samples.seconds(mask)
        share = 1.0 if seconds >= total_s else seconds / total_s
        cost_s = self.cost_s(mask) * share
        taken_s = np.bincount(samples.phase[mask], samples.weight_s[mask] * share, len(PHASES))
        self.left_s = np.maximum(0, self.left_s - taken_s)
        samples.weight_s[mask] *= 1 - share
        return cost_s

    def take_phase(self, phase: int) -> None:
        self.left_s[phase] = 0
        self.samples.weight_s[self.samples.phase == phase] = 0

    def take_known(self, mask: Mask, phase_s: Floats) -> None:
        """Take time that is known by phase, and as far as they have it, from these samples."""
        left_s = np.maximum(0, self.left_s - phase_s)
        for phase in np.flatnonzero(phase_s).tolist():
            self.take(mask & (self.samples.phase == phase), phase_s[phase])
        self.left_s = left_s
        self.samples.scale_to(left_s)

    def dilute(self, seconds: float) -> None:
        """Take time that is spread over all that the loop does."""
        kept = max(0.0, 1 - seconds / self.steady_s)
        self.left_s *= kept
        self.step_s *= kept
        self.samples.weight_s *= kept

    def take_from_step(self, step: int, phase: int, seconds: float) -> None:
        seconds = min(max(0.0, seconds), self.step_s[step, phase])
        self.step_s[step, phase] -= seconds
        self.left_s[phase] = max(0.0, self.left_s[phase] - seconds)

    def cost_s(self, mask: Mask) -> float:
        """Host time costs only as far as no device works through it."""
        return float(self.samples.weight_s[mask] @ self.exposure[self.samples.phase[mask]])

    def phase_cost_s(self, phase: int) -> float:
        return float(self.left_s[phase] * self.exposure[phase])

    def has_enough(self, mask: Mask) -> bool:
        return int((mask & (self.samples.weight_s > 0)).sum()) >= MIN_SAMPLES

    def share(self, seconds: float) -> float:
        return min(1.0, max(0.0, float(seconds) / self.loop.wall_s))

    def per_step(self, seconds: float) -> str:
        return (
            f"{duration(seconds / self.steps)} {'a step' if self.subject.has_steps else 'in all'}"
        )

    def finding(
        self,
        kind: str,
        where: Where | None,
        saving_s: float | None,
        advice_saving_s: float | None,
        evidence: str,
        advice: str,
    ) -> Finding:
        if kind in ("input", "gc", "host_code", "spikes", "checkpoint", "device_sync"):
            self.explained_idle_s += saving_s or 0.0
        shares = [
            None if each is None else self.share(each) for each in (saving_s, advice_saving_s)
        ]
        return Finding(kind, None, where, shares[0], shares[1], evidence, advice)


def _exposure(subject: Subject, samples: Samples, syncing: Mask) -> Floats:
    """For each phase, what a second of the host's time there costs the run."""
    device, host_s = subject.device, subject.loop.phase_s.copy()
    if not device:
        return np.ones(len(PHASES))
    host_s[OTHER] -= samples.seconds(syncing & samples.in_phases(OTHER))
    cost_s = device.total_s.copy()
    cost_s[[DATA, GC]] = device.idle_s[[DATA, GC]]
    exposure: Floats = np.nan_to_num(cost_s / np.maximum(host_s, 1e-12), nan=1.0)
    exposure[[OTHER, HOOKS]] = np.minimum(1.0, exposure[[OTHER, HOOKS]])
    # Host code among the model's kernels is hidden as far as other work on the host alone is.
    alone = [DATA, GC, OTHER]
    exposure[[FORWARD, BACKWARD]] = (
        exposure[alone] @ host_s[alone] / max(host_s[alone].sum(), 1e-12)
    )
    return exposure
