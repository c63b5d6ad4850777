"""Python in the loop that is not the model: metrics, logging, callbacks."""

import re
from collections.abc import Iterator

import numpy as np

from stepwatch._units import duration
from stepwatch.analysis.culprit import find_culprit, main_callee, where_of
from stepwatch.analysis.findings.ledger import Ledger
from stepwatch.analysis.loop import Mask
from stepwatch.analysis.report import Finding
from stepwatch.store.rows import BACKWARD, FORWARD, GC, OPTIMIZER, OTHER
from stepwatch.store.samples import State

_MAX_SITES = 8
_SPREAD_OUT = 2.5  # times the floor, for many small things to be a finding together


def find(ledger: Ledger) -> Iterator[Finding]:
    samples, activity = ledger.samples, ledger.activity
    if not ledger.has_enough(samples.in_phases(FORWARD, OTHER)):
        yield from _without_samples(ledger)
        return
    yield from _on_another_thread(ledger)
    for site in list(samples.seconds_by(activity.site, activity.host))[:_MAX_SITES]:
        at_site = activity.at_site(site)
        own = at_site & activity.host
        whole = own | (at_site & samples.in_phases(GC) & (site not in activity.spine))
        if ledger.cost_s(whole) >= ledger.floor_s and ledger.has_enough(own):
            yield _finding(ledger, own, whole)
    if ledger.cost_s(activity.host) >= _SPREAD_OUT * ledger.floor_s:
        yield _finding(ledger, activity.host, activity.host)


def _finding(ledger: Ledger, own: Mask, whole: Mask) -> Finding:
    samples = ledger.samples
    culprit, callee = find_culprit(samples, own), main_callee(samples, own)
    is_blocked = (samples.blocked_share(own) or 0) > 0.5
    in_model = samples.is_mostly(own, samples.where(lambda x: x.in_model))
    in_backward = samples.is_mostly(own, samples.in_phases(BACKWARD))
    is_on_cpu = samples.is_mostly(own, ledger.on_cpu)
    in_steps = samples.is_mostly(own, samples.step >= 0)
    in_other = samples.is_mostly(own, samples.in_phases(OTHER))
    phase = OTHER if in_other else BACKWARD if in_backward else FORWARD
    usual_s = float(np.median(ledger.step_s[:, phase])) * ledger.steps
    every_step = in_steps and usual_s > samples.seconds(own) / 3
    total_s = ledger.take(whole)

    name = str(culprit or "code outside the model")
    cost = ledger.per_step(total_s) if every_step else f"{duration(total_s)} in all"
    evidence = f"{name.replace('the code', 'The code', 1)} takes {cost}"
    evidence += f", {'waiting' if is_blocked else 'computing'}" + (
        f" in {callee}" if callee else ""
    )
    gain_s = None
    if callee and "format_stack" in callee and not in_other:
        evidence += ", as autograd's anomaly detection does for every operation."
        advice = "Remove set_detect_anomaly(True), if it is on."
    elif callee and re.fullmatch(r"\w*lightning's log(_dict)?\(\)", callee):
        evidence += "."
        advice, gain_s = "Log fewer values, or call self.log() in every 10th step.", total_s * 0.9
    elif in_backward:
        evidence += ", inside the backward pass."
        advice = "Remove that hook, or have it do its work only in some steps."
    elif is_on_cpu and not ledger.loop.phase_s[BACKWARD]:  # which would tell the two apart
        evidence += ". Either its tensors are on the CPU, or it launches many tiny kernels."
        advice = "Move them to the GPU. If they are there, use larger batches or a CUDA graph."
    elif is_on_cpu:
        evidence += ". No kernel runs meanwhile, so its tensors are likely on the CPU."
        advice = "Do that on the GPU, or in the dataset if it needs no gradients."
    elif in_model and not in_other:
        evidence += ". It runs inside the model, but is no tensor operation."
        advice = "Move it out of the forward pass, or write it with tensor operations."
    elif in_other and every_step:
        evidence += ", after the backward pass." if ledger.loop.phase_s[BACKWARD] else "."
        advice, gain_s = "Run it every 10th step, if it only measures or logs.", total_s * 0.9
    else:
        evidence += "."
        advice = "Make it cheaper or rarer. If it prepares batches, move it into the dataset."
    return ledger.finding("host_code", where_of(culprit), total_s, gain_s, evidence, advice)


def _on_another_thread(ledger: Ledger) -> Iterator[Finding]:
    """Each tensor operation ends by asking for the GIL, which a busy thread is slow to give."""
    samples = ledger.samples
    held = samples.in_state(State.GIL_HELD) & samples.in_state(State.BLOCKED)
    held &= samples.in_phases(FORWARD, BACKWARD, OPTIMIZER, OTHER)
    if ledger.cost_s(held) < 1.5 * ledger.floor_s or not ledger.has_enough(held):
        return
    others = ledger.subject.other_threads
    busy = others.in_state(State.RUNNING) & others.in_state(State.GIL_HELD)
    if culprit := find_culprit(others, busy):
        total_s = ledger.take(held)
        yield ledger.finding(
            "host_code",
            culprit.where,
            total_s,
            total_s,
            f"Training waits {ledger.per_step(total_s)} for the GIL, which another thread holds in "
            f"{culprit}.",
            "Move that work to another process.",
        )


def _without_samples(ledger: Ledger) -> Iterator[Finding]:
    total_s = float(ledger.idle_s[OTHER]) if ledger.subject.device else ledger.phase_cost_s(OTHER)
    is_scripts = ledger.loop.updates and not ledger.subject.process.trainer
    if is_scripts and total_s >= 1.5 * ledger.floor_s:
        ledger.take_phase(OTHER)
        yield ledger.finding(
            "host_code",
            None,
            total_s,
            None,
            f"Code between the steps takes {ledger.per_step(total_s)}. No stack samples say which.",
            "Record with stack sampling on, or put stepwatch.span() around the suspects.",
        )
