"""A flame graph as a picture. It has no script, so it can be shown anywhere."""

import re
from collections.abc import Iterator
from html import escape

from rich.cells import cell_len, set_cell_size

from stepwatch.analysis.views.view import Flame
from stepwatch.render.colours import NO_PHASE, PHASE_COLOURS, ink_on
from stepwatch.render.columns import fitted
from stepwatch.system.text import plain
from stepwatch.system.units import duration, percent

_WIDTH, _MARGIN, _TOP, _ROW, _LETTER = 1200, 10, 36, 18, 6.7  # pixels
_NARROWEST = 0.2  # pixels, under which a frame can't be seen
# The opacity of each kind of frame, so that the user's own stand out from libraries'.
_STRENGTHS = {"phase": 1, "own": 0.62, "operator": 0.62}
_LIBRARY_STRENGTH = 0.24  # the opacity of all other frames
_TITLE_LETTERS = 130  # which fit the picture's width


def flame_svg(flame: Flame, title: str) -> Iterator[str]:
    height, scale = _TOP + _ROW * (max(flame.depth) + 1) + _MARGIN, _WIDTH - 2 * _MARGIN
    title = _text(fitted(plain(title), _TITLE_LETTERS))
    yield (
        '<?xml version="1.0" encoding="UTF-8"?>\n<svg xmlns="http://www.w3.org/2000/svg" '
        f'width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}" '
        'font-family="Menlo, Consolas, monospace" font-size="11">\n'
        '<rect width="100%" height="100%" fill="#fff"/>\n'
        f'<text x="{_MARGIN}" y="22" font-size="14">{title}</text>\n'
    )
    next_left, phases = {0: float(_MARGIN)}, {0: ""}  # by depth
    for index, depth, seconds in zip(flame.name, flame.depth, flame.total_s, strict=True):
        name, place, kind = flame.names[index]
        share = seconds / flame.total_s[0]
        left, width = next_left[depth], share * scale
        next_left[depth], next_left[depth + 1] = left + width, left
        phase = phases[depth + 1] = name if kind == "phase" else phases[depth]
        if width < _NARROWEST:
            continue
        label, top = plain(f"{name} ({place})" if place else name), _TOP + depth * _ROW
        ink = ink_on(phase) if kind == "phase" else "#000"
        opacity = _STRENGTHS.get(kind, _LIBRARY_STRENGTH)
        yield (
            f"<g><title>{_text(label)}: {duration(seconds)}, {escape(percent(share))}</title>"
            f'<rect x="{left:.1f}" y="{top}" width="{max(_NARROWEST, width - 0.5):.1f}" '
            f'height="{_ROW - 1}" rx="2" fill="{PHASE_COLOURS.get(phase, NO_PHASE)}" '
            f'fill-opacity="{opacity}"/><text x="{left + 3:.1f}" y="{top + 12}" '
            f'fill="{ink}">{_text(_cut(label, int((width - 5) / _LETTER)))}</text></g>\n'
        )
    yield "</svg>\n"


def _cut(label: str, letters: int) -> str:
    if cell_len(label) <= letters:
        return label
    return set_cell_size(label, letters - 1) + "…" if letters > 2 else ""


def _text(text: str) -> str:
    """Text escaped for XML, which forbids two characters that a terminal does not mind."""
    return escape(re.sub("[\ufffe\uffff]", "\ufffd", text))
