"""Numbers and users' text, in forms fit for a terminal."""

import unicodedata

from rich.cells import cell_len

# Controls, line and paragraph separators, and invisible marks such as those that reverse text.
_UNSAFE_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})


def plain(text: str) -> str:
    """Spell out what a terminal would act on."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in _UNSAFE_CATEGORIES
        else character
        for character in text
    )


def fitted(text: str, width: int) -> str:
    """Shorten in the middle, since names tend to differ at their ends."""
    if cell_len(text) <= width:
        return text
    head, tail = text[: width // 2], text[-(width // 2) :]
    while cell_len(head) + 3 + cell_len(tail) > width:
        head, tail = (head[:-1], tail) if len(head) > len(tail) else (head, tail[1:])
    return f"{head}...{tail}"


def padded(text: str, width: int) -> str:
    text = fitted(text, width)
    return text + " " * (width - cell_len(text))


def figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def count(value: float) -> str:
    return f"{value:,.0f}" if value == int(value) else f"{value:,.1f}"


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
