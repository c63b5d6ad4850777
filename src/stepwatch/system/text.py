"""Users' text, in forms fit for a terminal."""

import unicodedata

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
