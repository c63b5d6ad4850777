"""One colour for each phase, everywhere.

The first seven are Okabe and Ito's. The others were chosen to stay apart from them, and from each
other, under the three kinds of colour blindness.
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
    "rollout": "#a3005a",
    "environment": "#1d3b2a",
}
NO_PHASE: Final = "#8a9bb0"


def ink_on(phase: str) -> str:
    return "#fff" if phase in ("backward", "compile", "gc", "rollout", "environment") else "#000"
