"""Users' text, in forms fit for a terminal."""

import unicodedata

from rich.cells import cell_len

# Controls, line and paragraph separators, and invisible marks such as those that reverse text.
_UNSAFE_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})


def plain(text: str) -> str:
    """Spell out what a terminal would act on."""
    if text.isprintable():
        return text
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
