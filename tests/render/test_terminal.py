import io
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from loop_parts import Parts
from msgspec.structs import replace
from rich.cells import cell_len

import stepwatch
from stepwatch.render.columns import fitted
from stepwatch.render.json import as_json
from stepwatch.render.terminal.run import run_text
from stepwatch.system.units import duration, size


@pytest.fixture
def report(clock, recorded):
    parts = Parts(clock)
    with recorded() as profiler:
        for x in parts.loader(100):
            with stepwatch.span("train"):
                parts.train_on(x)
    return profiler.report()


def test_the_layout(report):
    assert """
Steps       100 steps, 100 updates
Step time   median 17.0 ms, p95 17.0 ms; 118 samples/s
Warm-up     1 step in 17.0 ms, left out of step time
""" in str(report)
    assert """
Phase           Time   Share
data          700 ms   41.2%  █████████████████████
backward      500 ms   29.4%  ███████████████
forward       300 ms   17.6%  █████████
optimizer     200 ms   11.8%  ██████
""" in str(report)
    assert """
Span                               Calls     Total      Self    Median       Max
train                                100    1.00 s    1.00 s   10.0 ms   10.0 ms
""" in str(report)


names = st.text(max_size=200) | st.sampled_from(["[red]x[/red]", "\x1b]0;x\x07", "漢" * 90, ":x:"])


@given(
    name=names, scale=st.sampled_from([1e-6, 1, 1e6]), encoding=st.sampled_from(["utf-8", "ascii"])
)
def test_any_text_fits_80_columns_and_stays_text(report, name, scale, encoding):
    span = replace(report.spans[0], name=name, calls=10**12, total_s=scale)
    phases = {
        key: replace(x, device_s=scale, device_idle_s=scale) for key, x in report.phases.items()
    }
    run = replace(report.run, command=[name, name], path=name or ".")
    changed = replace(report, spans=[span] * 12, notes=[name], run=run, phases=phases)
    file = io.TextIOWrapper(io.BytesIO(), encoding, newline="")
    file.write(run_text(changed, file))
    file.seek(0)
    printed = file.read()
    assert max(map(cell_len, printed.split("\n"))) <= 80
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", printed)
    if name in ("[red]x[/red]", ":x:"):
        assert f"\n{name}  " in printed
    assert json.loads(as_json(changed))["spans"][0]["name"] == name


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (2e-7, "0.20 us"),
        (0.00099951, "1.00 ms"),
        (59.94, "59.9 s"),
        (900, "15.0 min"),
        (1e6, "278 h"),
    ],
)
def test_durations(seconds, text):
    assert duration(seconds) == text


def test_sizes():
    assert [size(n) for n in (12, 999_600, 3.2e9)] == ["12 B", "1.00 MB", "3.20 GB"]


@given(st.text(max_size=30), st.integers(-5, 30))
def test_text_is_fitted_to_any_width(text, width):
    assert cell_len(fitted(text, width)) <= max(3, width)
