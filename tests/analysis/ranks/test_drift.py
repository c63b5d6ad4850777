"""A slow rank told from uneven cores, on simulated ranks whose steps take about 0.1 s."""

import re

import numpy as np
import pytest
from harness import notes_of
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated_ranks import write_job

import stepwatch
from stepwatch.store.rows import BACKWARD, FORWARD, OPTIMIZER

PASSES = slice(FORWARD, BACKWARD + 1)


def quiet(rank, step):
    return 14 + step % 3 / 10, 0.005


def larger_batches(rank, ms):
    ms[:, PASSES] *= 1.5 if rank == 1 else 1


def outcome(folder, fault, readings, steps=60, ranks=2):
    """The stragglers' ranks, and the seconds of steps that a note asks for."""
    write_job(folder / "out", ranks, steps, fault, readings=readings)
    report = stepwatch.load(folder / "out").report()
    asked = re.search(r"The model ran slower.*Record (\d+) s", notes_of(report))
    return [x.rank for x in report.findings if x.kind == "straggler"], asked and int(asked[1])


@pytest.mark.parametrize("ranks", [2, 4])
def test_on_even_cores_a_slow_rank_is_named_within_seconds(tmp_path, ranks):
    assert outcome(tmp_path, larger_batches, quiet, ranks=ranks) == ([1], None)


def test_so_is_one_that_becomes_slow_on_the_way(tmp_path):
    def fault(rank, ms):
        larger_batches(rank, ms[32:])

    assert outcome(tmp_path, fault, quiet, steps=64) == ([1], None)


@pytest.mark.parametrize(
    "readings",
    [
        pytest.param(None, id="an early release"),
        pytest.param(lambda rank, step: (14 * (step < 20), 0), id="too few readings"),
        pytest.param(lambda rank, step: (14, None), id="a system that keeps no queue times"),
        pytest.param(lambda rank, step: (14 + 5 * (step % 2), 0), id="the speed wanders"),
        pytest.param(lambda rank, step: (14 + 5 * rank, 0), id="its host is slower"),
        pytest.param(lambda rank, step: (14, 0.25 * rank), id="it waits for a core"),
    ],
)
def test_unless_the_readings_show_even_cores_it_is_only_noted(tmp_path, readings):
    assert outcome(tmp_path, larger_batches, readings) == ([], 25)


@pytest.mark.parametrize("sign", ["its optimizer", "the other's passes", "no optimizer"])
def test_the_steps_can_show_uneven_cores_that_the_readings_missed(tmp_path, sign):
    def fault(rank, ms):
        larger_batches(rank, ms)
        if sign == "its optimizer":
            ms[:, OPTIMIZER] *= 1 + 0.25 * rank
        elif sign == "the other's passes":
            ms[20:35, PASSES] *= 1 if rank else 1.3
        else:
            ms[:, OPTIMIZER] = 0

    assert outcome(tmp_path, fault, quiet) == ([], 25)


@pytest.mark.parametrize(("queued", "expected"), [(0.6, ([], 25)), (0, ([1], None))])
def test_over_twice_as_slow_is_drift_only_if_it_waited_for_a_core(tmp_path, queued, expected):
    def fault(rank, ms):
        ms *= 2.6 if rank else 1

    assert outcome(tmp_path, fault, lambda rank, step: (14, queued * rank)) == expected


def long_spells(rank, ms):
    """Rank 0's core is slow for the first 10 s, and then rank 1's."""
    ms[slice(60, None) if rank else slice(60)] *= 1.7


def test_where_cores_are_slow_for_long_a_run_must_be_longer(tmp_path_factory):
    named, asked_s = outcome(tmp_path_factory.mktemp("new"), long_spells, quiet, steps=320)
    assert not named and asked_s == pytest.approx(100, abs=5)
    assert outcome(tmp_path_factory.mktemp("old"), long_spells, None, steps=320) == ([1], None)


def test_a_core_that_stays_slow_far_longer_than_any_other_is_named(tmp_path):
    assert outcome(tmp_path, long_spells, quiet, steps=1280) == ([1], None)


def test_another_ranks_spell_of_large_batches_is_no_slow_core(tmp_path):
    def fault(rank, ms):
        ms[slice(60, None) if rank else slice(60), PASSES] *= 1.7

    assert outcome(tmp_path, fault, quiet, steps=320) == ([1], None)


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.integers(2, 4), st.integers(40, 120), st.booleans())
def test_a_healthy_job_on_noisy_cores_has_no_straggler(tmp_path_factory, seed, ranks, steps, seen):
    """Each core is slow in spells of 1.5 s or more, which the readings may miss altogether."""

    def slowness(rank):
        draw = np.random.default_rng([seed, rank])
        lengths = 15 + draw.exponential(30, 8).astype(int)
        return np.repeat(np.roll([1, draw.uniform(1.2, 1.9)] * 4, draw.integers(2)), lengths)

    def fault(rank, ms):
        ms *= slowness(rank)[:steps, None]

    def readings(rank, step):
        return 14 * slowness(rank)[step] ** seen, 0

    assert not outcome(tmp_path_factory.mktemp("noisy"), fault, readings, steps, ranks)[0]
