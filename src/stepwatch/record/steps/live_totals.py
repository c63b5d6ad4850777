"""Figures while a run goes on, for whoever logs them."""

from collections.abc import Callable
from operator import add, sub

from stepwatch.store.records import ResourceReading
from stepwatch.store.rows import BACKWARD, DATA, FORWARD, PHASES, ROW, VALIDATION, RowFlag

_Sums = tuple[float, ...]  # of each phase's nanoseconds, and then:
_SAMPLES, _BATCHES, _ROWS = range(len(PHASES), len(PHASES) + 3)
_NOTHING: _Sums = (0,) * (_ROWS + 1)
_TELLING = RowFlag.LEAD | RowFlag.STEP | RowFlag.MARKED | RowFlag.TRAINED | RowFlag.EVALUATION
_TELLING |= RowFlag.EVALUATED_MID_STEP


class LiveTotals:
    """Final rows, added up by their thread and kind. Any thread may read them."""

    def __init__(self) -> None:
        self.is_wanted = False
        self.sums: dict[tuple[int, int], _Sums] = {}  # replaced, and never changed
        self.resources: ResourceReading | None = None

    def add(self, thread: int, rows: bytes) -> None:
        if not self.is_wanted:
            return
        by_kind: dict[tuple[int, int], list[tuple[float, ...]]] = {}
        for row in ROW.iter_unpack(rows):
            by_kind.setdefault((thread, row[-1] & _TELLING), []).append(row)
        sums = dict(self.sums)
        for key, alike in by_kind.items():
            _, *columns, _ = map(sum, zip(*alike, strict=True))
            sums[key] = tuple(map(add, sums.get(key, _NOTHING), (*columns, len(alike))))
        self.sums = sums


class Meter:
    """Reads what has been added since it last gave any figures."""

    def __init__(self, totals: LiveTotals, catch_up: Callable[[], None]) -> None:
        self._totals, self.catch_up = totals, catch_up
        self._read, self._resources = totals.sums, totals.resources
        totals.is_wanted = True

    def read(self) -> dict[str, float]:
        """Times wait for the next step to end. As in the report, a step leaves out validation."""
        sums = self._totals.sums
        steps, phase_ns, samples = _in_the_loop(sums, self._read)
        figures: dict[str, float] = {"steps": _in_the_loop(sums, {})[0], **self._usage()}
        by_phase, loop_ns = dict(zip(PHASES, phase_ns, strict=True)), sum(phase_ns)
        if loop_ns > 0:
            figures |= {f"{name}_share": ns / loop_ns for name, ns in by_phase.items()}
        if steps:
            self._read, step_ns = sums, loop_ns - phase_ns[VALIDATION]
            figures |= {
                f"{x}_s": ns / steps / 1e9 for x, ns in (by_phase | {"step": step_ns}).items()
            }
            if samples and step_ns > 0:
                figures["samples_per_s"] = samples / step_ns * 1e9
        return {f"stepwatch/{name}": value for name, value in figures.items()}

    def _usage(self) -> dict[str, float]:
        before, now = self._resources, self._totals.resources
        if not now:
            return {}
        names = ("memory_bytes", "worker_memory_bytes", "device_memory_bytes")
        usage = {name: value for name in names if (value := getattr(now, name))}
        if before and (cores := now.cores_since(before)) is not None:
            usage["cpu_cores"] = cores
            if (share := now.utilization_since(before)) is not None:
                usage["device_utilization"] = share
        self._resources = now
        return usage


def _in_the_loop(
    sums: dict[tuple[int, int], _Sums], earlier: dict[tuple[int, int], _Sums]
) -> tuple[int, list[float], float]:
    """Steps, phases and samples, by the report's rules for the thread that trains."""

    def rows_with(flag: int, thread: int) -> float:
        return sum(x[_ROWS] for key, x in sums.items() if key[0] == thread and key[1] & flag)

    def claim_to_train(thread: int) -> list[float]:
        return [
            rows_with(flag, thread)
            for flag in (RowFlag.TRAINED, RowFlag.MARKED, RowFlag.EVALUATION)
        ]

    main = max({thread for thread, _ in sums}, key=claim_to_train, default=-1)
    trains, is_marked, _ = map(bool, claim_to_train(main))
    step_flag = RowFlag.MARKED if is_marked else RowFlag.STEP if trains else RowFlag.EVALUATION
    eval_is_forward = (
        rows_with(RowFlag.EVALUATED_MID_STEP, main) > rows_with(RowFlag.STEP, main) / 2
    )
    total, steps = list(_NOTHING), 0
    for (thread, flags), own in sums.items():
        if thread != main or flags & RowFlag.LEAD:
            continue
        new = list(map(sub, own, earlier.get((thread, flags), _NOTHING)))
        if trains and flags & RowFlag.EVALUATION:
            new[VALIDATION] += new[DATA] + new[FORWARD] + new[BACKWARD]
            new[DATA] = new[FORWARD] = new[BACKWARD] = new[_SAMPLES] = 0
        elif eval_is_forward and flags & RowFlag.EVALUATED_MID_STEP:
            new[FORWARD], new[VALIDATION] = new[FORWARD] + new[VALIDATION], 0
        if flags & step_flag:
            steps += round(new[_BATCHES if step_flag == RowFlag.EVALUATION else _ROWS])
        total = list(map(add, total, new))
    return steps, total[: len(PHASES)], total[_SAMPLES]
