"""The core's passes over packed events and rows, in C and in Python."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwatch.record.native import _core, twin
from stepwatch.record.native.events import ALL_THREADS, EVENT
from stepwatch.store.rows import PHASES, ROW

both = pytest.mark.parametrize("core", [_core, twin], ids=["c", "python"])
shapes = st.lists(st.tuples(st.integers(0, 1), st.integers(0, 3), st.just(0)), max_size=24)


def log_of(events):
    return b"".join(EVENT.pack(at * at, *event) for at, event in enumerate(events))


def row(start_ns, phase_ns=None, flags=0):
    return ROW.pack(start_ns, *(phase_ns or [0] * len(PHASES)), 32, 1, flags)


@both
@given(st.lists(st.sampled_from([ALL_THREADS, 3, 259, 255])))
def test_events_concern_a_thread_if_they_are_its_own_or_everyones(core, threads):
    events = log_of((0, 0, thread) for thread in threads)
    assert core.all_concern(3, events) == ({259, 255}.isdisjoint(threads))


@both
@given(shapes, shapes.filter(bool), shapes)
def test_runs_repeat_and_cover_most_of_a_steady_loop(core, before, step, after):
    pytest.importorskip("numpy")
    events, covered, end = before + step * 400 + after, 0, 0
    for first, period, repeats in core.find_runs(log_of(events), 24, 30):
        assert first >= end and repeats > 30
        end = first + period * repeats
        assert events[first:end] == events[first : first + period] * repeats
        covered += period * repeats
    assert covered > len(step) * 250


@both
@given(st.lists(st.tuples(st.integers(0, 10), st.integers(0, 2)), min_size=1, max_size=8))
def test_each_interval_goes_to_its_phase_of_its_row(core, places):
    period, first = len(places), 2 * len(places) + 1
    expected, start_ns = b"", 7
    for step in range(5):
        phase_ns = [0] * len(PHASES)
        for index, (phase, lag) in enumerate(places):
            phase_ns[phase] += 2 * (first + (step - lag) * period + index) - 1
        expected += row(start_ns, phase_ns)
        start_ns += sum(phase_ns)
    events, (phases, lags) = log_of([(0, 0, 0)] * (first + 5 * period)), zip(*places, strict=True)
    given_row = row(7, range(len(PHASES)))
    made = core.repeat_rows(events, first, 5, bytes(phases), bytes(lags), given_row, len(PHASES))
    assert made == expected


@pytest.mark.parametrize(
    ("first", "count", "phase", "lag"),
    [(0, 1, 0, 0), (1, 1, 0, 1), (5, 6, 0, 0), (1, 1, len(PHASES), 0)],
)
def test_nothing_beyond_the_events_or_the_row_is_touched(first, count, phase, lag):
    events = log_of([(0, 0, 0)] * 10)
    with pytest.raises(ValueError, match="beyond"):
        _core.repeat_rows(events, first, count, bytes([phase]), bytes([lag]), row(0), len(PHASES))


@both
@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 3)), min_size=1),
    st.integers(0, 3),
    st.integers(1, 4),
)
def test_the_longest_rows_include_equal_ones(core, rows, first, count):
    *starts, end_ns = itertools.accumulate((ns for ns, _ in rows), initial=100)
    packed = b"".join(row(start, flags=x[1]) for start, x in zip(starts, rows, strict=True))
    counted = [(at, ns) for at, (ns, flags) in enumerate(rows) if at >= first and flags < 2]
    expected = sorted(counted, key=lambda each: -each[1])[:count]
    assert core.longest_rows(packed, ROW.size, end_ns, first, 2, count) == expected
