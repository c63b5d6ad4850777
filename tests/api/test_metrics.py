"""`on_metrics`, with real loggers."""

import copy
import threading

import numpy as np
import pytest
import torch
from harness import TINY_MODEL, wait_until
from loop_parts import Parts

import stepwatch


def test_each_call_covers_the_steps_since_the_last(clock, recorded):
    parts, calls = Parts(clock), []
    with recorded(on_metrics=calls.append, metrics_interval_s=0.05) as profiler:
        for data_ms in (7, 27):
            for x in parts.loader(50, data_ms=data_ms):
                parts.train_on(x)
            wait_until(lambda: calls)
            with torch.no_grad():
                for x in parts.loader(5, data_ms=1):
                    parts.model(x)
    report, timed = profiler.report(), [x for x in calls if "stepwatch/step_s" in x]
    counts = np.diff([0, *(each["stepwatch/steps"] for each in timed)])
    assert len(timed) > 1 and sum(counts) == report.steps.count == 100
    for name in ("data", "forward", "backward", "optimizer"):
        times = [each[f"stepwatch/{name}_s"] for each in timed]
        assert times @ counts == pytest.approx(report.phases[name].total_s)
    assert [x["stepwatch/step_s"] for x in timed] @ counts == pytest.approx(50 * (0.017 + 0.037))
    assert any(each.get("stepwatch/validation_share") for each in calls)
    for each in timed:
        assert each["stepwatch/samples_per_s"] == pytest.approx(2 / each["stepwatch/step_s"])
    assert {type(value) for each in calls for value in each.values()} == {int, float}


@pytest.mark.parametrize("marks", [True, False])
def test_inference_and_marked_steps_are_counted_as_in_the_report(clock, recorded, marks):
    parts, calls = Parts(clock), []
    with recorded(on_metrics=calls.append) as profiler, torch.no_grad():
        for index, x in enumerate(parts.loader(12)):
            parts.model(x)
            if marks and index % 2:
                profiler.step()
    assert (
        [x["stepwatch/steps"] for x in calls]
        == [profiler.report().steps.count]
        == [12 // (1 + marks)]
    )


def test_a_logger_that_blocks_or_raises_does_not_stop_training(clock, recorded, capfd):
    parts, has_trained, calls = Parts(clock), threading.Event(), []

    def log(metrics):
        calls.append(metrics["stepwatch/steps"])
        has_trained.wait()
        raise SystemExit("no network")

    with recorded(on_metrics=log, metrics_interval_s=0.01) as profiler:
        for _ in range(2):
            for x in parts.loader(20):
                parts.train_on(x)
            wait_until(lambda: calls)
        copy.deepcopy(profiler)
        has_trained.set()
    assert calls[-1] == 40 and capfd.readouterr().err.count("on_metrics raised") == 1


@pytest.mark.parametrize(
    "options", [{"on_metrics": "wandb"}, {"metrics_interval_s": 0}, {"metrics_interval_s": "1"}]
)
def test_bad_options_raise_at_the_call(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        stepwatch.profile(**options)


TO_MLFLOW = """
import glob, mlflow, stepwatch
options = {"on_metrics": mlflow.log_metrics, "metrics_interval_s": 0.05}
with stepwatch.profile(quiet=True, **options), mlflow.start_run():
    for x in batches(9):
        train_on(x)
    # Not get_run(), which raises if it finds a metric's file before the first value is in it.
    while not glob.glob(f"runs/*/{mlflow.active_run().info.run_id}/metrics/stepwatch"):
        time.sleep(0.05)
print([run.data.metrics["stepwatch/steps"] for run in mlflow.search_runs(output_format="list")])
"""


def test_mlflow_gets_them_in_the_scripts_own_run(workspace):
    done = workspace.python(
        workspace.write(TINY_MODEL, TO_MLFLOW),
        MLFLOW_TRACKING_URI=(workspace.folder / "runs").as_uri(),
        MLFLOW_ALLOW_FILE_STORE="true",
        MLFLOW_DISABLE_TELEMETRY="true",
    )
    assert done.stdout == "[9.0]\n", done.stderr
