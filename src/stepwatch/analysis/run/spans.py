"""Each span's totals and percentiles, over all processes."""

from collections import Counter

import numpy as np

from stepwatch.analysis.run.device.times import DeviceTimes
from stepwatch.analysis.schema.parts import SpanSummary
from stepwatch.store.records import SpanTotals, add_spans, bucket_middle_ns


def summarise_spans(
    parts: list[dict[str, SpanTotals]], devices: list[DeviceTimes | None]
) -> list[SpanSummary]:
    waiting = _waiting_shares([each for each in devices if each])
    totals: dict[str, SpanTotals] = {}
    for part in parts:
        add_spans(totals, list(part.values()))
    return [
        SpanSummary(
            name=span.name,
            calls=span.calls,
            total_s=span.total_ns / 1e9,
            self_s=span.self_ns / 1e9,
            max_s=span.max_ns / 1e9,
            median_s=_percentile_ns(span, 50) / 1e9,
            p95_s=_percentile_ns(span, 95) / 1e9,
            p99_s=_percentile_ns(span, 99) / 1e9,
            device_wait_s=waiting.get(span.name, 0) * span.self_ns / 1e9 if any(devices) else None,
        )
        for span in sorted(totals.values(), key=lambda span: (-span.total_ns, span.name))
    ]


def _waiting_shares(devices: list[DeviceTimes]) -> dict[str, float]:
    """The part of each span's self time in which the host waited for its device."""
    waited_s, own_s = Counter[str](), Counter[str]()
    for each in devices:
        waits = each.as_samples(each.waited_s)
        for totals, samples in ((waited_s, waits), (own_s, each.host_samples())):
            by_span = np.bincount(samples.span, samples.weight_s).tolist()
            totals.update(dict(zip(samples.span_names, by_span, strict=False)))
    return {name: x / (x + own_s[name]) for name, x in waited_s.items() if x > 0}


def _percentile_ns(span: SpanTotals, percent: int) -> float:
    """The shortest call that at least `percent` of the calls do not exceed."""
    calls, passed = sum(span.buckets.values()), 0
    for bucket, count in sorted(span.buckets.items()):
        passed += count
        if passed * 100 >= calls * percent and calls > 1:
            return min(bucket_middle_ns(bucket), span.max_ns)
    return span.max_ns
