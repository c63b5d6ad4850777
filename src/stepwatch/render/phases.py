"""The terminal's table of phases."""

from collections.abc import Iterator

from rich.text import Text

from stepwatch._units import duration, percent
from stepwatch.analysis.report import Phase
from stepwatch.render.colours import PHASE_COLOURS
from stepwatch.render.layout import Layout


def phase_table(all_phases: dict[str, Phase], layout: Layout, idle_title: str) -> Iterator[Text]:
    phases = {name: x for name, x in all_phases.items() if x.total_s or x.device_s}
    if not phases:
        return
    on_device = any(phase.device_s is not None for phase in phases.values())
    bar_width = 28 if on_device else 50
    heading = f"{'Phase':<11}{'Host' if on_device else 'Time':>9}{'Share':>8}"
    if on_device:
        heading += f"{'':<{bar_width + 2}}{'Device':>11}{idle_title:>11}"
    yield Text(heading, "bold")
    for name, phase in phases.items():
        bar = layout.block * round(phase.share * bar_width)
        yield Text.assemble(
            f"{name:<11}{duration(phase.total_s):>9}{percent(phase.share):>8}  ",
            (bar.ljust(bar_width), PHASE_COLOURS[name]),
            _device_columns(phase) if on_device else "",
        )


def _device_columns(phase: Phase) -> str:
    device = "-" if phase.device_s is None else duration(phase.device_s)
    idle = duration(phase.device_idle_s) if phase.device_idle_s else "-"
    return f"{device:>11}{idle:>11}"
