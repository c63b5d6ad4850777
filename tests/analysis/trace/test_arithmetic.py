"""Intervals, nesting and self time, against plain reference code."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stepwatch.analysis.trace import tree as tree_module
from stepwatch.analysis.trace.intervals import Intervals
from stepwatch.analysis.trace.tree import Amounts, Tree
from stepwatch.traces.columns import Ranges

PAIRS = st.lists(st.tuples(st.integers(-20, 40), st.integers(0, 15)), max_size=12)
EVENTS = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30), st.integers(0, 20)), max_size=40)


def columns(pairs):
    start, length = np.array(pairs, np.int64).reshape(-1, 2).T
    return start, start + length


def moments(pairs):
    return {time for start, length in pairs for time in range(start, start + length)}


def moments_in(intervals):
    assert all(intervals.start < intervals.end) and all(intervals.end[:-1] < intervals.start[1:])
    return moments(zip(intervals.start, intervals.end - intervals.start, strict=True))


@settings(max_examples=300)
@given(PAIRS, PAIRS)
def test_intervals_behave_as_sets_of_moments(first, second):
    a, b = Intervals.of(*columns(first)), Intervals.of(*columns(second))
    in_a, in_b = moments(first), moments(second)
    assert (moments_in(a), a.ns) == (in_a, len(in_a))
    assert moments_in(a | b) == in_a | in_b
    assert moments_in(a & b) == in_a & in_b
    assert moments_in(a - b) == in_a - in_b
    assert a.ns_within(*columns(second)).tolist() == [len(in_a & moments([x])) for x in second]
    assert a.holds(np.arange(-25, 60)).tolist() == [time in in_a for time in range(-25, 60)]
    if in_a:
        assert a.spread(len(in_a)).tolist() == sorted(in_a)


def tree_of(events):
    thread, start, length = np.array(events, np.int64).reshape(-1, 3).T
    label = np.arange(len(events), dtype=np.int32)
    return Tree(Ranges(start.copy(), start + length, label, thread.astype(np.int32)))


def plain_parents(events):
    """A stack for each thread. Events are known by their place in the list."""
    parents, stacks = {}, {}
    for at in sorted(range(len(events)), key=lambda at: (events[at][1], -events[at][2])):
        thread, start, length = events[at]
        stack = stacks.setdefault(thread, [])
        while stack and not (start < (end := sum(events[stack[-1]][1:])) >= start + length):
            del end, stack[-1]
        parents[at] = stack[-1] if stack else None
        stack.append(at)
    return parents


@settings(max_examples=400)
@given(EVENTS, st.sampled_from([1, 3, 1000]))
def test_parents_and_self_times_match_a_plain_stack(events, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tree_module, "BLOCK", block)
        tree = tree_of(events)
        is_wanted = tree.label % 3 == 0
        nearest, outermost = tree.nearest(is_wanted), tree.outermost(is_wanted)
    parents, event_of = plain_parents(events), [*tree.label.tolist(), None]
    for row, event in enumerate(event_of[:-1]):
        assert event_of[tree.parent[row]] == parents[event]
        children = [events[child][1:] for child, parent in parents.items() if parent == event]
        assert tree.self_ns[row] == len(moments([events[event][1:]]) - moments(children))
        chain = [event]
        while parents[chain[-1]] is not None:
            chain.append(parents[chain[-1]])
        wanted = [each for each in chain if each % 3 == 0] or [None]
        assert (event_of[nearest[row]], event_of[outermost[row]]) == (wanted[0], wanted[-1])


@given(EVENTS)
def test_each_moment_finds_the_range_that_began_last(events):
    tree = tree_of(events)
    asked = [(thread, time) for thread in range(4) for time in range(-1, 52)]
    threads, times = np.array(asked).T
    for (thread, time), found in zip(asked, tree.around(threads, times), strict=True):
        holds = (tree.rows.thread == thread) & (tree.start <= time) & (time < tree.end)
        assert found == max(np.flatnonzero(holds), default=-1)


@given(EVENTS)
def test_totals_hold_all_that_starts_inside(events):
    tree = tree_of(events)
    rows = np.arange(len(tree))
    totals = Amounts(rows, 2**rows).inside(tree, slice(0, len(tree)))
    for row in rows:
        inside = (tree.rows.thread == tree.rows.thread[row]) & (tree.start < tree.end[row])
        assert totals[row] == (2**rows)[(rows == row) | ((rows > row) & inside)].sum()


def test_ranges_nested_very_deep():
    depth = 20_000
    tree = tree_of([(0, at, 2 * (depth - at)) for at in range(depth)] + [(0, 2 * depth, 1)])
    assert tree.parent.tolist() == [*range(-1, depth - 1), -1]
    assert tree.self_ns.tolist() == [2] * depth + [1]
