"""Figures as people read them."""

from collections.abc import Sequence


def figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def count(value: float) -> str:
    return f"{value:,.0f}" if value == int(value) else f"{value:,.1f}"


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def duration(seconds: float) -> str:
    if seconds == 0:
        return "0"
    for unit, size, limit in (
        ("us", 1e-6, 999.5),
        ("ms", 1e-3, 999.5),
        ("s", 1, 599.5),
        ("min", 60, 180),
    ):
        if seconds / size < limit:
            return f"{figure(seconds / size)} {unit}"
    return f"{figure(seconds / 3600)} h"


def size(byte_count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= scale * 0.9995:
            return f"{figure(byte_count / scale)} {unit}"
    return f"{byte_count:.0f} B"


def counted(number: float, noun: str, plural: str = "s") -> str:
    return f"{count(number)} {noun}{'' if number == 1 else plural}"


def flop_count(flops: float) -> str:
    for unit, scale in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if flops >= scale * 0.9995:
            return f"{figure(flops / scale)} {unit}"
    return f"{flops:.0f}"


def listed(items: Sequence[object], most: int = 6) -> str:
    names = [str(each) for each in items[:most]] + [f"{len(items) - most:,} more"] * (
        len(items) > most
    )
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
