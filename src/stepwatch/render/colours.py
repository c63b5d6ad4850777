"""One colour for each phase, everywhere.

The first seven are Okabe and Ito's. The others were chosen to stay apart from them, and from each
other, under the three kinds of colour blindness, and to show on both a light and a dark page.
"""

from typing import Final

PHASE_COLOURS: Final = {
    "data": "#e69f00",
    "forward": "#56b4e9",
    "backward": "#0072b2",
    "optimizer": "#009e73",
    "sync": "#d55e00",
    "validation": "#cc79a7",
    "checkpoint": "#f0e442",
    "compile": "#6c47cc",
    "gc": "#874b1c",
    "hooks": "#b9ffbb",
    "other": "#cacaca",
    "rollout": "#a50f69",
    "environment": "#87c369",
}
NO_PHASE: Final = "#8a9bb0"


def ink_on(phase: str) -> str:
    return "#fff" if phase in ("backward", "compile", "gc", "rollout") else "#000"
