"""Phase times while a run goes on, for whoever logs them."""

from stepwatch.store.rows import PHASES, ROW, Flag


class LiveTotals:
    def __init__(self) -> None:
        self.is_wanted = False
        self._phase_ns, self._steps = [0.0] * len(PHASES), 0

    def add(self, rows: bytes) -> None:
        for _, *phase_ns, _, _, flags in ROW.iter_unpack(rows) if self.is_wanted else ():
            if not flags & Flag.LEAD:
                self._phase_ns = [a + b for a, b in zip(self._phase_ns, phase_ns, strict=True)]
                self._steps += bool(flags & Flag.STEP)

    def take(self) -> dict[str, float]:
        """Seconds for each step since the last time, with validation shared among the steps."""
        if not self._steps:
            return {}
        phase_s = [ns / self._steps / 1e9 for ns in self._phase_ns]
        self._phase_ns, self._steps = [0.0] * len(PHASES), 0
        by_name = dict(zip((*PHASES, "step"), (*phase_s, sum(phase_s)), strict=True))
        return {f"stepwatch/{name}_s": seconds for name, seconds in by_name.items()}
