"""The replay, against a simulated allocator."""

import io
import pickle

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from snapshot_parts import MIB, Allocator, report_on, saved

from stepwatch.analysis.snapshot.replay import Replay
from stepwatch.snapshots.reader import read_snapshot

SIZES = st.one_of(
    st.integers(1, MIB), st.integers(MIB, 30 * MIB), st.integers(9 * MIB, 10 * MIB + 9)
)
MOVES = st.one_of(
    st.tuples(st.just("alloc"), SIZES),
    st.tuples(st.sampled_from(["free", "request", "complete", "empty"]), st.integers(0, 99)),
)
# The second block keeps a rest too small to split off, and outlives the neighbour that shows it.
KEEPS_A_REST = [
    *[("alloc", 5 * MIB)] * 3,
    *[("free", 1), ("alloc", 5 * MIB - 4096), ("free", 1), ("free", 1)],
]


def played(moves, expandable=False):
    allocator, live, pending = Allocator(expandable), [], []
    live.append(allocator.alloc(1))
    for move, number in moves:
        if move == "alloc":
            live.insert(-1, allocator.alloc(number))
        elif move == "free" and live:
            allocator.free(live.pop(number % len(live)))
        elif move == "request" and live:
            pending.append(live.pop(number % len(live)))
            allocator.request_free(pending[-1])
        elif move == "complete" and pending:
            allocator.complete_free(pending.pop(number % len(pending)))
        elif move == "empty":
            allocator.empty_cache()
    return allocator


def replayed(snapshot):
    (device,) = read_snapshot(io.BytesIO(pickle.dumps(snapshot)), None, 10**9)
    return Replay(device)


@settings(max_examples=150)
@given(st.lists(MOVES, min_size=10, max_size=50), st.booleans())
@example(KEEPS_A_REST, False)
def test_every_moment_is_as_the_allocator_had_it(moves, expandable):
    allocator = played(moves, expandable)
    replay = replayed(allocator.snapshot())
    states = [replay.state(at) for at in range(len(allocator.entries))]
    found = [(x.allocated_bytes, x.reserved_bytes, x.largest_free_bytes) for x in states]
    assert found == allocator.states
    assert all(
        x.allocated_bytes + x.pending_bytes + x.free_bytes == x.reserved_bytes for x in states
    )
    assert replay.peak_bytes == found[replay.peak_at][0] == max(x[0] for x in found)
    assert replay.max_reserved_bytes == max(x[1] for x in found)
    assert (replay.start_bytes, replay.unmatched_bytes) == (0, 0)


@settings(max_examples=150)
@given(st.lists(MOVES, min_size=10, max_size=50), st.booleans(), st.integers(0, 999))
def test_a_history_without_its_start_gives_the_peak_of_the_rest(moves, expandable, cut):
    allocator = played(moves, expandable)
    dropped = 1 + cut % (len(allocator.entries) - 1)
    replay = replayed(allocator.snapshot(dropped))
    truth = max(x[0] for x in allocator.states[dropped - 1 :])
    # Such a block may have kept a rest that nothing in the history shows.
    unsure = [
        x
        for x in replay.blocks
        if x.allocated_at < 0 <= x.freed_at <= replay.end and x.size_bytes > MIB
    ]
    assert 0 <= truth - replay.peak_bytes <= len(unsure) * MIB * (not expandable)
    assert replay.unmatched_bytes == 0


@pytest.mark.parametrize("skipped", ["free_requested", "free_completed"])
def test_either_entry_of_a_free_is_enough(skipped):
    allocator = played(KEEPS_A_REST)
    allocator.entries = [x for x in allocator.entries if x["action"] != skipped]
    assert replayed(allocator.snapshot()).peak_bytes == 15 * MIB + 512


def test_a_history_that_does_not_fit_gives_no_peak(tmp_path):
    allocator = played(KEEPS_A_REST)
    allocator.entries = [x for x in allocator.entries if not x["action"].startswith("free")]
    report = report_on(saved(tmp_path, allocator.snapshot()))
    assert report.devices[0].peak is None and "Its peak is unknown" in report.verdict
    assert report.devices[0].final.allocated_bytes == allocator.states[-1][0]
    assert "does not lead to the blocks" in report.notes[0]
