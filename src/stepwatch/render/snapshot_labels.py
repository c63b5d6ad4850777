"""The titles and labels of a snapshot's report, for the terminal and the page."""

from typing import Final

from stepwatch.analysis.naming import place_of
from stepwatch.analysis.schema.snapshot import SnapshotDevice, SnapshotLine, SnapshotState

STATE_TITLES: Final = {
    "reserved_bytes": "Reserved",
    "allocated_bytes": "Allocated",
    "free_bytes": "Free",
    "fragmented_bytes": "Fragmented",
    "largest_free_bytes": "Largest free",
}


def kind_label(kind: str) -> str:
    return kind.replace("_", " ")


def line_label(line: SnapshotLine) -> str:
    if line.file is None or line.line is None:
        return line.function
    return f"{line.function} ({place_of(line.file, line.line)})"


def moment_label(device: SnapshotDevice) -> str:
    """When the tables of kinds and lines hold."""
    return "at the peak" if device.peak else "at the snapshot"


def labelled_states(device: SnapshotDevice) -> list[tuple[str, SnapshotState]]:
    last_oom = device.ooms[-1].state if device.ooms else None
    states = ("At the peak", device.peak), ("Out of memory", last_oom), ("At the end", device.final)
    return [(label, state) for label, state in states if state]
