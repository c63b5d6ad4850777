"""A window's size is judged from the real heap, at rates that a made-up clock sets."""

import itertools

import numpy as np
import pytest

from stepwatch.capture import limits
from stepwatch.store.records import WindowSettings

pytestmark = pytest.mark.skipif(not limits._mallinfo(), reason="RSS hides untouched memory")


def held_mb_when_ended(growth_mb, every_ms, max_window_mb, has_steps):
    """Grows the heap by each amount in turn. None frees all that is held."""
    watch, held = limits.WindowLimits(WindowSettings(max_window_mb=max_window_mb)), []
    watch.begin(0)
    for turn, mb in enumerate(growth_mb, 1):
        held = [] if mb is None else [*held, np.empty(int(mb * 1e6), np.uint8)]
        if reason := watch.reached(turn * every_ms * 10**6, turn if has_steps else 0):
            assert "max_window_mb" in reason
            return sum(each.nbytes for each in held) / 1e6
    return None


@pytest.mark.parametrize("mb_per_s", [100, 500, 1200])
@pytest.mark.parametrize("max_window_mb", [40, 150])
def test_steps_end_a_window_near_its_size_on_a_slow_or_a_fast_core(mb_per_s, max_window_mb):
    held_mb = held_mb_when_ended([mb_per_s / 100] * 199, 10, max_window_mb, has_steps=True)
    assert max_window_mb <= held_mb <= 1.25 * max_window_mb


def test_fast_growth_within_a_step_ends_a_window_once_it_has_lasted():
    assert held_mb_when_ended([240] * 9, 800, 200, has_steps=False) == 1200


def test_activations_that_come_and_go_within_a_step_do_not():
    passes = itertools.chain.from_iterable([[240] * 4 + [None]] * 5)
    assert held_mb_when_ended(passes, 800, 200, has_steps=False) is None
