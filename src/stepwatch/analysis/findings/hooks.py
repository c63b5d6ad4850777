"""A trainer's callbacks, loggers and hooks."""

import re
from collections.abc import Iterator

from stepwatch.analysis.run.culprit import find_culprit, where_of
from stepwatch.analysis.run.ledger import Ledger
from stepwatch.analysis.run.loop import Mask
from stepwatch.analysis.schema.parts import Finding
from stepwatch.store.rows import HOOKS
from stepwatch.system.units import counted, duration

_OWNERS = ("[Callback]", "[Logger]", "[LightningModule]", "[LightningDataModule]", "[Trainer]log")
_IS_NO_HOOK = re.compile(
    r"\.(\w+_step(?<!optimizer_step)|optimizer_\w+|configure_\w+|setup|teardown)$"
)
_AT_AN_END = re.compile(r"\.on_(train|validation|test|predict)_(start|begin|end)$")
_SPREAD_OUT = 2.5  # times the floor, for many small hooks to be a finding together
_RARER = 10
_OWN = 0.8  # of the hooks' time. With more waiting for a device in them, spans would mislead


def find(ledger: Ledger) -> Iterator[Finding]:
    if ledger.phase_cost_s(HOOKS) < ledger.floor_s:
        return
    samples, spans = ledger.samples, ledger.subject.process.spans
    in_hooks = samples.in_phases(HOOKS)
    if not ledger.has_enough(in_hooks):
        yield from _by_spans(ledger)
        return
    for name, own in samples.by_span(in_hooks).items():
        if _AT_AN_END.search(name) and name in spans and spans[name].calls == 1:
            ledger.take(own)
        elif ledger.cost_s(own) >= ledger.floor_s and ledger.has_enough(own):
            yield _finding(ledger, name or "A hook", own)
    if (total_s := ledger.cost_s(in_hooks)) >= _SPREAD_OUT * ledger.floor_s:
        largest = ", ".join(list(samples.by_span(in_hooks))[:3])
        ledger.take(in_hooks)
        evidence = f"Hooks take {ledger.per_step(total_s)} between them. The largest are {largest}."
        advice = "Log less often, and remove the callbacks that this run does not need."
        yield ledger.finding("host_code", None, total_s, None, evidence, advice)


def _finding(ledger: Ledger, name: str, own: Mask) -> Finding:
    samples = ledger.samples
    culprit = find_culprit(samples, own, lambda stack: stack.under_trainer)
    is_blocked = (samples.blocked_share(own) or 0) > 0.5
    total_s = ledger.take(own)
    evidence = f"{_cost(ledger, name, total_s)}, {'waiting' if is_blocked else 'computing'}"
    evidence += f". It is mostly {culprit}.{culprit.on_its_calls}" if culprit else "."
    advice, share = _advice(ledger, name)
    return ledger.finding(
        "host_code", where_of(culprit), total_s, share and share * total_s, evidence, advice
    )


def _by_spans(ledger: Ledger) -> Iterator[Finding]:
    hooks = [
        span
        for name, span in ledger.subject.process.spans.items()
        if name.startswith(_OWNERS) and not _IS_NO_HOOK.search(name) and span.calls > 1
    ]
    subject = ledger.subject
    if subject.host_s[HOOKS] < _OWN * subject.loop.phase_s[HOOKS]:
        return
    exposure = min(1.0, subject.paced_s[HOOKS] / subject.loop.phase_s[HOOKS])
    for span in sorted(hooks, key=lambda each: -each.self_ns):
        total_s = min(exposure * span.self_ns / 1e9, float(ledger.left_s[HOOKS]))
        if total_s < ledger.floor_s:
            return
        ledger.left_s[HOOKS] -= total_s
        advice, share = _advice(ledger, span.name)
        evidence = f"{_cost(ledger, span.name, total_s)}."
        yield ledger.finding(
            "host_code", None, total_s, share and share * total_s, evidence, advice
        )


def _cost(ledger: Ledger, name: str, total_s: float) -> str:
    span = ledger.subject.process.spans.get(name)
    if not span or span.calls >= ledger.steps:
        return f"{name} takes {ledger.per_step(total_s)}"
    return f"{name} takes {duration(total_s)} in {counted(span.calls, 'call')}"


def _advice(ledger: Ledger, name: str) -> tuple[str, float | None]:
    """With the share of its time that following it would save."""
    options, rarer = ledger.subject.options, 1 - 1 / _RARER
    if (span := ledger.subject.process.spans.get(name)) and span.calls < _RARER:
        return "Make it cheaper, or have another process do that work.", None
    if re.search(r"Progress\w*\.on_\w*(batch|step)_end", name):
        return f"Refresh the progress bar less often, or pass {options.no_progress_bar}.", None
    if name.startswith(("[Logger]", "[Trainer]log")) or name.endswith(".on_log"):
        return f"Log {_RARER} times less often, with {options.logging}.", rarer
    if name.endswith("batch_transfer"):
        return "Move that work into the dataset, where workers can do it.", None
    return f"Have it do that work in every {_RARER}th call, if it only measures or logs.", rarer
