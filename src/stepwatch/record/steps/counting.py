"""The core's count of steps as they happen, by the rules of definition.py."""

from typing import NamedTuple

from stepwatch.record.native.core import core
from stepwatch.record.native.counter import packed
from stepwatch.record.steps.definition import LIVE_RULES


class Counts(NamedTuple):
    """What the process has done so far. Only the difference of two readings means anything."""

    detected: int = 0  # steps that have ended
    marked: int = 0  # calls of step()
    updates: int = 0
    backwards: int = 0
    shared: int = 0  # detected steps that were followed by one with the same fetch
    late: int = 0  # detected steps that were only known to be steps afterwards
    unfinished: int = 0  # steps that have been trained on, and are not counted yet

    @property
    def edges(self) -> int:
        """What the core's alarm is set in."""
        return self.detected + self.marked

    def steps_since(self, start: "Counts") -> int:
        """The number of the step in progress. One that had trained before `start` is left out."""
        detected = self.detected - start.detected - start.unfinished
        return self.marked - start.marked or max(0, detected)

    def total_since(self, start: "Counts") -> int:
        """How many steps the report would have, were recording to end here."""
        return self._replace(detected=self.detected + self.unfinished).steps_since(start)


def counts() -> Counts:
    return Counts(*core.get_counts())


def install_rules() -> None:
    core.set_rules(packed(LIVE_RULES))
