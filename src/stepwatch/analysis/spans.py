"""Each span's totals and percentiles, over all processes."""

from stepwatch.analysis.report import Span
from stepwatch.store.records import SpanTotals, add_spans, bucket_middle_ns


def summarise_spans(parts: list[dict[str, SpanTotals]]) -> list[Span]:
    totals: dict[str, SpanTotals] = {}
    for part in parts:
        add_spans(totals, list(part.values()))
    return [
        Span(
            name=span.name,
            calls=span.calls,
            total_s=span.total_ns / 1e9,
            self_s=span.self_ns / 1e9,
            max_s=span.max_ns / 1e9,
            median_s=_percentile_ns(span, 50) / 1e9,
            p95_s=_percentile_ns(span, 95) / 1e9,
            p99_s=_percentile_ns(span, 99) / 1e9,
        )
        for span in sorted(totals.values(), key=lambda span: (-span.total_ns, span.name))
    ]


def _percentile_ns(span: SpanTotals, percent: int) -> float:
    """The shortest call that at least `percent` of the calls do not exceed."""
    calls, passed = sum(span.buckets.values()), 0
    for bucket, count in sorted(span.buckets.items()):
        passed += count
        if passed * 100 >= calls * percent and calls > 1:
            return min(bucket_middle_ns(bucket), span.max_ns)
    return span.max_ns
