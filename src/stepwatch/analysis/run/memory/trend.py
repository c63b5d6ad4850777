"""Tells memory that is still growing at the end of a run from memory that has levelled off."""

from typing import NamedTuple

import numpy as np

from stepwatch.analysis.run.loop import Floats

PARTS = 4  # of the stretch in which it grows, each of which must add some
_STILL_GROWING = 0.4  # of the mean gain, which even the slowest part must add
_NOT_SLOWING = 0.6  # of the first part's gain, which the last must add
_SLOWING, _MUCH_FASTER = 0.85, 1.5  # times, against the first part; and before the stretch
_LEAST_READINGS = 5  # so that each part has one at both ends
_MOST_STARTS = 200  # that are tried
_RISES = 50  # into which the gain is cut, to see how long the pauses between them are
_LONGEST_PAUSE, _BRIEF = 2, 0.04  # at the end: times any earlier one, or a share of the stretch
_NOISE = 3  # of those rises, which a flat stretch may drift by
_STANDSTILL = 3  # times any other pause, after which the growth is a new one
_FIRST_STEPS = 3  # whose own allocations hide a leak's
_MOST_READINGS = 75  # in a hundred
_NEW_GROUND = 0.5  # of the gain, which must lie above all earlier levels


class Series(NamedTuple):
    """One memory's levels, in the order of time."""

    time_ns: Floats
    steps: Floats
    size_bytes: Floats

    @property
    def lasting(self) -> Floats:
        """What was never given back."""
        lowest: Floats = np.minimum.accumulate(self.size_bytes[::-1])[::-1]
        return lowest


class Rise(NamedTuple):
    """Steady growth, which lasts until the last reading."""

    since_ns: float
    since_step: int
    grown_bytes: float
    bytes_per_step: float | None  # None if it is all in one step
    bytes_per_s: float
    size_bytes: float  # at the end


def rise_in(series: Series, least_bytes: float) -> Rise | None:
    """The longest such growth. Any cache or warm-up before it is passed over."""
    count = len(series.steps)
    if count < _LEAST_READINGS or series.time_ns[-1] <= series.time_ns[0]:
        return None
    # A leak may slow the loop, so it is steadier by steps than by time.
    has_steps = series.steps[-1] - series.steps[0] >= PARTS
    along, lasting = series.steps if has_steps else series.time_ns, series.lasting
    starts = np.unique(np.linspace(0, count - _LEAST_READINGS, _MOST_STARTS).astype(int)).tolist()
    steady = [x for x in starts if _is_steady(along[x:], lasting[x:], least_bytes)]
    first = min(steady, default=None)
    if first is None or _has_stopped(along[first:], lasting[first:]):
        return None
    resumed = first + _after_a_standstill(along[first:], lasting[first:])
    first = next((each for each in steady if each >= resumed), first)
    grown = lasting[-1] - lasting[first]
    # What each epoch gathers and then drops would seem to grow in the last one.
    if lasting[-1] - series.size_bytes[:first].max(initial=0) < _NEW_GROUND * grown:
        return None
    # Where it swings by more than that, the readings may just have met ever higher troughs.
    if np.percentile((series.size_bytes - lasting)[first:], _MOST_READINGS) > grown:
        return None
    if _is_levelling_off(along, lasting, first):
        return None
    since = _start_of(along[first:], lasting[first:])
    grown = lasting[-1] - max(lasting[first], np.interp(since, along, lasting))
    since_ns, since_step = (float(np.interp(since, along, x)) for x in series[:2])
    is_from_start = since - along[0] <= max(_FIRST_STEPS, _BRIEF * (along[-1] - along[0]))
    steps, seconds = series.steps[-1] - since_step, max(1.0, series.time_ns[-1] - since_ns) / 1e9
    if first and has_steps and grown > 0:
        # Flat memory is seldom read, so the rise may have begun well before its first reading.
        before = lasting[-1] - grown - lasting[first - 1]
        is_at_its_start = since <= along[first]
        since_step = max(along[first - 1], since_step - is_at_its_start * before * steps / grown)
    return Rise(
        since_ns=since_ns,
        since_step=round(series.steps[0] if is_from_start else since_step),
        grown_bytes=float(grown),
        bytes_per_step=float(grown / steps) if has_steps and steps > 0 else None,
        bytes_per_s=float(grown / seconds),
        size_bytes=float(lasting[-1]),
    )


def _gains(along: Floats, lasting: Floats) -> Floats:
    gains: Floats = np.diff(np.interp(np.linspace(along[0], along[-1], PARTS + 1), along, lasting))
    return gains


def _is_steady(along: Floats, lasting: Floats, least_bytes: float) -> bool:
    if lasting[-1] - lasting[0] < least_bytes or along[-1] - along[0] < PARTS:
        return False
    gains = _gains(along, lasting)
    return bool(
        gains.min() >= _STILL_GROWING * gains.mean() and gains[-1] >= _NOT_SLOWING * gains[0]
    )


def _reached(along: Floats, lasting: Floats, shares: Floats) -> Floats:
    """Where it first got to these shares of its gain."""
    wanted = np.minimum(lasting[0] + shares * (lasting[-1] - lasting[0]), lasting[-1])
    after = np.searchsorted(lasting, wanted).clip(1, len(lasting) - 1)
    part = (wanted - lasting[after - 1]) / np.maximum(1, lasting[after] - lasting[after - 1])
    places: Floats = along[after - 1] + part * (along[after] - along[after - 1])
    return places


def _has_stopped(along: Floats, lasting: Floats) -> bool:
    """A leak may pause for an epoch, but not for far longer than it has before."""
    rises = _reached(along, lasting, np.arange(1, _RISES) / _RISES)
    pause = max(_LONGEST_PAUSE * np.diff(rises).max(), _BRIEF * (along[-1] - along[0]))
    return bool(along[-1] - rises[-1] > pause)


def _after_a_standstill(along: Floats, lasting: Floats) -> int:
    """A reading in the one pause that dwarfs the others, as after a cache has filled; or 0."""
    rises = _reached(along, lasting, np.arange(1, _RISES) / _RISES)
    pauses = rises[_NOISE:] - rises[:-_NOISE]
    at = int(pauses.argmax())
    others = pauses[np.abs(np.arange(len(pauses)) - at) >= _NOISE]
    if pauses[at] < _STANDSTILL * others.max():
        return 0
    return int(np.searchsorted(along, rises[at] + pauses[at] / 2)) - 1


def _start_of(along: Floats, lasting: Floats) -> float:
    """Where the rise's own line meets the level before it. The stretch may begin flat."""
    low, high = _reached(along, lasting, np.array([0.25, 0.75]))
    grown = lasting[-1] - lasting[0]
    slope = grown / 2 / max(high - low, 1.0)
    above = lasting - (lasting[0] + grown / 4 + (along - low) * slope)
    tolerance = max(
        grown / _RISES, 2 * np.abs(above[(along >= low) & (along <= high)]).max(initial=0)
    )
    level = lasting[(along < low) & (above > tolerance)].max(initial=lasting[0])
    return float(max(along[0], low - (lasting[0] + grown / 4 - level) / slope))


def _is_levelling_off(along: Floats, lasting: Floats, first: int) -> bool:
    """As a cache does that is filled at random: ever slower, and much faster before."""
    gains, length = _gains(along[first:], lasting[first:]), along[-1] - along[first]
    earlier = max(along[0], along[first] - length)
    gain_before = lasting[first] - np.interp(earlier, along, lasting)
    is_long = along[first] - earlier >= length / PARTS
    was_faster = gain_before * length > _MUCH_FASTER * gains.sum() * (along[first] - earlier)
    return bool(is_long and was_faster and gains[-1] < _SLOWING * gains[0])
