"""Python in the loop that is not the model: metrics, logging, callbacks."""

from collections.abc import Iterator

import numpy as np

from stepwatch.analysis.run.culprit import Culprit, find_culprit, where_of
from stepwatch.analysis.run.ledger import Ledger
from stepwatch.analysis.run.loop import Mask
from stepwatch.analysis.run.span_places import PlacedSpan
from stepwatch.analysis.savings import FAR_BELOW
from stepwatch.analysis.schema.parts import Finding
from stepwatch.analysis.stacks import Stack
from stepwatch.store.rows import BACKWARD, FORWARD, GC, OPTIMIZER, OTHER
from stepwatch.store.samples import State
from stepwatch.system.units import duration

_MAX_SITES = 8
_SPREAD_OUT = 2.5  # times the floor, for many small things to be a finding together
_OUTSIDE = 0.75  # of a span, for it to be no part of the model


def find(ledger: Ledger) -> Iterator[Finding]:
    samples, activity = ledger.samples, ledger.activity
    if not ledger.has_enough(samples.in_phases(FORWARD, OTHER)):
        yield from _by_spans(ledger)
        yield from _without_samples(ledger)
        return
    yield from _on_another_thread(ledger)
    for site in list(samples.seconds_by(activity.site, activity.host))[:_MAX_SITES]:
        at_site = activity.at_site(site)
        own = at_site & activity.host
        whole = own | (at_site & samples.in_phases(GC) & (site not in activity.spine))
        if ledger.cost_s(whole) >= ledger.floor_s and ledger.has_enough(own):
            yield _finding(ledger, own, whole)
    yield from _by_spans(ledger)
    if ledger.cost_s(activity.host) >= _SPREAD_OUT * ledger.floor_s:
        yield _finding(ledger, activity.host, activity.host)


def _by_spans(ledger: Ledger) -> Iterator[Finding]:
    """A span's time is exact, and joins parts that are each too small for a finding."""
    samples, activity = ledger.samples, ledger.activity
    reported: set[str] = set()
    for span in ledger.spans:
        if reported & span.inside:
            continue
        within = span.holds(samples)
        if (sampled_s := ledger.subject.samples.seconds(within)) and ledger.has_enough(within):
            own = within & activity.host
            share = min(1.0, ledger.cost_s(own) / sampled_s)
            if share >= _OUTSIDE and share * span.total_s >= ledger.floor_s:
                reported.add(span.name)
                yield _finding(ledger, own, own, span._replace(phase_s=share * span.phase_s))
        elif ledger.loop.updates and span.phase_s[OTHER] >= _OUTSIDE * span.total_s:
            total_s = min(float(span.phase_s[OTHER]), ledger.phase_cost_s(OTHER))
            # Its samples, if it had any, may have gone to another finding.
            if total_s >= ledger.floor_s and ledger.cost_s(within) >= sampled_s / 2:
                reported.add(span.name)
                ledger.take_known(within, np.eye(len(ledger.left_s))[OTHER] * total_s)
                cost = ledger.per_step(total_s)
                evidence = f"The span {span.name!r} takes {cost}, after the backward pass."
                advice = "Make it cheaper, or run it in fewer steps if it only measures or logs."
                yield ledger.finding("host_code", None, total_s, None, evidence, advice)


def _finding(ledger: Ledger, own: Mask, whole: Mask, span: PlacedSpan | None = None) -> Finding:
    samples = ledger.samples
    culprit = find_culprit(samples, own)
    call = culprit.main_call if culprit else None
    in_library = samples.is_mostly(own, samples.where(lambda x: x.own and x.own[-1].runs_loop))
    is_blocked = (samples.blocked_share(own) or 0) > 0.5
    in_model = samples.is_mostly(own, samples.where(lambda x: x.in_model))
    in_backward = samples.is_mostly(own, samples.in_phases(BACKWARD))
    is_on_cpu = samples.is_mostly(own, ledger.on_cpu)
    formats_stacks = samples.is_mostly(own, samples.where(_formats_a_stack))
    in_steps = samples.is_mostly(own, samples.step >= 0)
    in_other = samples.is_mostly(own, samples.in_phases(OTHER))
    phase = OTHER if in_other else BACKWARD if in_backward else FORWARD
    usual_s = float(np.median(ledger.step_s[:, phase])) * ledger.steps
    every_step = in_steps and usual_s > samples.seconds(own) / 3
    around = span or next(
        (x for x in ledger.spans if samples.is_mostly(own, x.holds(samples))), None
    )
    total_s = ledger.take(whole)
    total_s = span.total_s if span else total_s

    is_named = bool(culprit and culprit.is_all and not span)
    name = f"The span {span.name!r}" if span else "Code outside the model"
    name = str(culprit).replace("the ", "The ", 1) if is_named else name
    cost = ledger.per_step(total_s) if every_step else f"{duration(total_s)} in all"
    evidence = f"{name} takes {cost}, {'waiting' if is_blocked else 'computing'}"
    gain_s = None
    if formats_stacks and not in_other:
        evidence += ", as autograd's anomaly detection does for every operation."
        advice = "Remove set_detect_anomaly(True), if it is on."
    elif call and call.package.endswith("lightning") and call.name.endswith((".log", ".log_dict")):
        evidence += "."
        advice, gain_s = "Log fewer values, or call self.log() in every 10th step.", total_s * 0.9
    elif in_library and culprit:
        evidence += "."
        advice = (
            f"That is {culprit.frame.function.package}'s own code. Look for an option that runs it "
            "less often, or on more at a time."
        )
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
    evidence += _on_its_parts(culprit, is_named)
    if around and not span:
        share = ledger.share(around.total_s)
        evidence += f" It is in the span {around.name!r}, which takes {share:.0%} of the loop."
    if in_other and total_s < FAR_BELOW * (other_s := float(ledger.subject.paced_s[OTHER])):
        evidence += f" All of 'other' is {ledger.share(other_s):.0%}, but the rest is other code."
    return ledger.finding("host_code", where_of(culprit), total_s, gain_s, evidence, advice)


def _formats_a_stack(stack: Stack) -> bool:
    return any(frame.function.name == "format_stack" for frame in stack.below_own)


def _on_its_parts(culprit: Culprit | None, is_named: bool) -> str:
    if not culprit:
        return ""
    return f" {culprit.with_its_share}." * (not is_named) + culprit.on_its_calls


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
            f"Code between the steps takes {ledger.per_step(total_s)}. No stack samples say which, "
            "and it may be part of the update, such as gradient clipping.",
            "Record with stack sampling on, or put a stepwatch.span() around each suspect alone.",
        )
