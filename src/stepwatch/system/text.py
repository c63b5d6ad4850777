"""Escapes the characters in users' text that a terminal would act on."""

import unicodedata

# Controls, line and paragraph separators, and invisible marks such as those that reverse text.
_UNSAFE_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})


def plain(text: str) -> str:
    """The text with control characters and invisible marks spelled out, as in `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in _UNSAFE_CATEGORIES
        else character
        for character in text
    )
