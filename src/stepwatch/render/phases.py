"""The table of phases, for the terminal and the page."""

from typing import NamedTuple

from stepwatch.analysis.schema.parts import Phase
from stepwatch.render.columns import time_cell
from stepwatch.system.units import duration


class PhaseRow(NamedTuple):
    """One phase's time and share, and its further cells as text."""

    name: str
    seconds: float
    share: float
    cells: list[str]


class PhaseTable(NamedTuple):
    """The phases as a table. `clock` says whose time it shows: the host's or the GPU's."""

    clock: str
    titles: list[str]  # of the cells
    rows: list[PhaseRow]  # the largest first
    waited_s: float | None = None  # by the host, for a device


def table_of(all_phases: dict[str, Phase]) -> PhaseTable:
    phases = {name: x for name, x in all_phases.items() if x.total_s or x.device_s}
    if any(each.device_wait_s is not None for each in phases.values()):
        return _on_the_device(phases)
    on_device = any(each.device_s is not None for each in phases.values())  # in a trace
    rows = [
        PhaseRow(
            name,
            x.total_s,
            x.share,
            [time_cell(x.device_s), time_cell(x.device_idle_s or None)] * on_device,
        )
        for name, x in phases.items()
    ]
    rows.sort(key=lambda row: -row.seconds)
    return PhaseTable("Host" if on_device else "Time", ["Device", "Idle"] * on_device, rows)


def _on_the_device(phases: dict[str, Phase]) -> PhaseTable:
    wall_s = sum(each.total_s for each in phases.values())
    is_measured = any(each.device_busy_s is not None for each in phases.values())

    def row(name: str, phase: Phase) -> PhaseRow:
        seconds = phase.device_s or 0.0
        use = time_cell(phase.device_idle_s or None)
        if is_measured:
            use = f"{(phase.device_busy_s or 0) / seconds:.0%}" if seconds else "-"
        own_s = max(0.0, phase.total_s - (phase.device_wait_s or 0))
        return PhaseRow(name, seconds, seconds / wall_s, [use, duration(own_s)])

    rows = sorted((row(*each) for each in phases.items()), key=lambda each: -each.seconds)
    waited_s = sum(each.device_wait_s or 0 for each in phases.values())
    return PhaseTable("GPU", ["Busy" if is_measured else "Min. idle", "Host"], rows, waited_s)
