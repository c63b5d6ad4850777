"""Cuts and pads text to a width, counted in the cells of a terminal."""

from rich.cells import cell_len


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
