"""Leaks are told from memory that levels off, in made-up series with noise."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwatch.analysis.run.memory.trend import Series, rise_in

MB, STEPS = 1e6, np.arange(0.0, 1000, 10)
seeds, sizes = st.integers(0, 1000), st.floats(300 * MB, 30_000 * MB)


def rise_of(added, seed):
    warm_up = 40 * MB * (1 - np.exp(-STEPS / 20))
    noise = np.random.default_rng(seed).uniform(0, 10 * MB, len(STEPS))
    return rise_in(Series(STEPS * 1e7, STEPS, 500 * MB + warm_up + noise + added), 75 * MB)


@given(seeds, sizes, st.integers(0, 850))
def test_a_leak_is_found_with_its_start_and_rate(seed, size, since):
    per_step = size / (STEPS[-1] - since)
    rise = rise_of(per_step * np.maximum(0, STEPS - since), seed)
    assert rise.since_step == pytest.approx(since, abs=80)  # the warm-up lasts as long
    assert rise.bytes_per_step == pytest.approx(per_step, rel=0.2)


@given(seeds, sizes, st.integers(40, 190))
def test_a_leak_in_each_epoch_is_found(seed, size, epoch):
    assert rise_of(STEPS // epoch * size / 4, seed)


@given(seeds, sizes)
def test_a_leak_after_a_cache_has_filled(seed, size):
    added = size * (np.minimum(STEPS, 200) / 100 + np.maximum(0, STEPS - 500) / 500)
    assert rise_of(added, seed).since_step == pytest.approx(500, abs=60)


@given(seeds, sizes, st.integers(10, 900))
def test_a_cache_that_is_full_is_none(seed, size, full_at):
    assert not rise_of(size * np.minimum(1, STEPS / full_at), seed)


@given(seeds, sizes, st.integers(50, 330))
def test_a_cache_that_fills_at_random_is_none(seed, size, pace):
    assert not rise_of(size * (1 - np.exp(-STEPS / pace)), seed)


@given(seeds, sizes, st.integers(50, 500))
def test_what_each_epoch_drops_is_none(seed, size, epoch):
    assert not rise_of(size * (STEPS % epoch) / epoch, seed)


@given(seeds, sizes, st.integers(1, 999))
def test_one_jump_is_none(seed, size, at):
    assert not rise_of(size * (at <= STEPS), seed)


def test_a_start_that_lies_between_two_readings():
    steps = np.array([60, 61, 81, 145, 239, 326, 347, 367, 384, 404, 429, 445, 462, 485], float)
    series = Series(steps * 1e7, steps, 841e6 + 1e6 * np.maximum(0, steps - 300))
    rise = rise_in(series, 75e6)
    assert (rise.since_step, rise.bytes_per_step) == (300, pytest.approx(1e6))
