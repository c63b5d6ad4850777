"""When levels are stored, and when they call for a search."""

import gc
import random

from hypothesis import given
from hypothesis import strategies as st

from stepwatch.record.memory.growth import LevelLog, Staircase
from stepwatch.record.own_time import make_spares, no_collection
from stepwatch.store.memory_records import MemoryLevel

MB = 1_000_000


def searches(levels, **options):
    stairs, found = Staircase(**options), []
    for at, level in enumerate(levels):
        stairs.add(level)
        if stairs.wants_search():
            stairs.note_search()
            found.append(at)
    return found


def test_a_jump_calls_for_no_search_and_a_leak_for_ever_rarer_ones():
    assert not searches([100 * MB] * 50 + [900 * MB] * 50)
    found = searches(range(0, 100_000 * MB, MB))
    assert found[:2] == [48, 68] and len(found) < 25


def test_a_small_leak_after_a_large_cache_gets_searches_of_its_own():
    levels = [*range(0, 5000 * MB, 50 * MB), *[5000 * MB] * 20, *range(5000 * MB, 5100 * MB, MB)]
    assert [at - 120 for at in searches(levels, is_recent=True) if at > 100][:2] == [48, 68]


@given(st.integers(0, 100), st.integers(0, 2 * MB))
def test_a_weeks_levels_are_few_and_in_order(seed, leak):
    noise, log, stored = random.Random(seed), LevelLog(), []
    for step in range(0, 7 * 24 * 3600, 150):
        stored += log.add(MemoryLevel(step * 10**9, step, step * leak + noise.randrange(500 * MB)))
    assert len(stored) < 3000 and stored == sorted(set(stored), key=lambda each: each.step)
    assert stored[-1].step > step - 1000


def test_what_our_work_keeps_brings_no_collection_forward(no_collections):
    make_spares()
    gc.collect()
    scripts = [set() for _ in range(100)]
    before = gc.get_count()[0]
    with no_collection():
        ours = [set() for _ in range(3000)]
    assert abs(gc.get_count()[0] - before) < 10 < len(scripts) < len(ours)
