"""`on_metrics`: hands a run's live figures to the script's logger, from a thread of its own."""

import sys
from collections.abc import Callable

from stepwatch.record import faults
from stepwatch.record.steps.live_totals import Meter
from stepwatch.record.threads import ThreadEvent, start_thread

OnMetrics = Callable[[dict[str, float]], object]

_LAST_CALL_S = 10.0  # the wait for the last call, so that a stuck logger can't hold up the exit


class MetricsFeed:
    """The thread that calls `on_metrics` at each interval.

    A slow logger gets fewer calls, each over a longer stretch, and training never waits.
    """

    def __init__(self, meter: Meter, on_metrics: OnMetrics, interval_s: float) -> None:
        self._meter, self._on_metrics = meter, on_metrics
        self._interval_s = interval_s
        self._is_over, self._has_ended = ThreadEvent(), ThreadEvent()
        self._has_failed = False
        self._mlflow_run: str | None = None
        if not start_thread(self._run, "on_metrics", self._has_ended.set):
            self._has_ended.set()

    def finish(self) -> None:
        """Make the last call, once recording has ended."""
        self._is_over.set()
        if not self._has_ended.wait(_LAST_CALL_S):
            faults.warn(f"on_metrics has not returned in {_LAST_CALL_S:g} s, and is left running.")

    def _run(self) -> None:
        while not self._is_over.wait(self._interval_s):
            self._meter.catch_up()
            self._send()
        self._send()
        self._has_ended.set()

    def _send(self) -> None:
        if not (metrics := self._meter.read())["stepwatch/steps"]:
            return
        try:
            self._on_metrics(metrics, **self._for_mlflow(metrics))
        except BaseException as error:  # sys.exit() would end this thread
            if not self._has_failed:
                cause = f"{type(error).__name__}: {error}"
                faults.warn(f"on_metrics raised an error ({cause}). Training goes on.")
            self._has_failed = True

    def _for_mlflow(self, metrics: dict[str, float]) -> dict[str, object]:
        """The options that name MLflow's run. Its active run is per thread, and ours has none."""
        fluent = sys.modules.get("mlflow.tracking.fluent")
        if self._on_metrics is not getattr(fluent, "log_metrics", None):
            return {}
        if run := getattr(fluent, "_get_latest_active_run", lambda: None)():
            self._mlflow_run = run.info.run_id  # which may have ended by the last call
        return {"step": int(metrics["stepwatch/steps"]), "run_id": self._mlflow_run}
