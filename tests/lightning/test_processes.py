"""Lightning in real processes: ranks, signals and the command line."""

import json
import socket
import sys
from pathlib import Path

import lightning
import pytest
from lightning_parts import SCRIPT, files_in

import stepwatch

EXAMPLES = Path(__file__).parents[2] / "examples"
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}

# gloo's threads sometimes abort a process that is shutting down, with or without stepwatch.
LEAVE = "if __name__ == '__main__': sys.stdout.flush(); os._exit(0)"

ALL_KINDS = """
def profilers():
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=2, repeat=1)
    return [
        SimpleProfiler("simple", "x"),
        AdvancedProfiler("advanced", "x", dump_stats=True),
        PyTorchProfiler("pytorch", "x", schedule=schedule),
        PassThroughProfiler(),
        StepwatchProfiler(),
    ]
"""


def the_run(workspace):
    (folder,) = (workspace.folder / "stepwatch-runs").iterdir()
    return stepwatch.load(folder).report()


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_two_ranks_with_every_class(workspace, strategy):
    # A fork server is sent the same pickles as a spawned rank, and imports Lightning only once.
    script = f"""
    def strategy_for(profiler):
        if {strategy!r} == "ddp" or isinstance(profiler, StepwatchProfiler):
            return {strategy!r}
        torch.multiprocessing.set_forkserver_preload(["lightning.pytorch"])
        return lightning.pytorch.strategies.DDPStrategy(start_method="forkserver")
    if __name__ == "__main__":
        for profiler in profilers():
            trainer = trainer_with(profiler, strategy=strategy_for(profiler), devices=2)
            run_stage(trainer, "fit", Net(), batches=12)
        run_stage(trainer, "test", Net(), batches=8)
        assert not trainer.is_global_zero or profiler.report().steps.count == 6
    """
    done = workspace.python(workspace.write(SCRIPT, ALL_KINDS, script, LEAVE), **LOOPBACK)
    assert done.returncode == 0, done.stderr
    reports = ["fit-x-0.txt", "fit-x-1.txt"]
    assert files_in(workspace.folder / "simple") == reports
    assert {*reports, "fit-x-1-run_training_batch.prof"} < set(
        files_in(workspace.folder / "advanced")
    )
    traces = [
        f"fit-x-{rank}-[Strategy]DDPStrategy.{step}_step.T.pt.trace.json"
        for rank in (0, 1)
        for step in ("training", "validation")
    ]
    assert files_in(workspace.folder / "pytorch") == sorted(reports + traces)
    report = the_run(workspace)
    assert (report.status, report.ranks, report.steps.count) == ("complete", 2, 6)
    assert [(x.stage, x.ranks, x.steps.count) for x in report.other_stages] == [("test", 2, 4)]
    assert {x.name: x.calls for x in report.spans}["[Strategy]DDPStrategy.backward"] == 12
    assert done.stderr.count("fit: complete, 2 ranks") == 1


def test_ranks_on_two_nodes_do_not_share_a_file(workspace):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    script = """
    for profiler in profilers()[::4]:
        run_stage(trainer_with(profiler, strategy="ddp", devices=1, num_nodes=2), "fit", Net())
    """
    command = sys.executable, workspace.write(SCRIPT, ALL_KINDS, script, LEAVE)
    nodes = [workspace.start(*command, NODE_RANK=x, MASTER_PORT=port, **LOOPBACK) for x in "01"]
    assert [workspace.finish(node).returncode for node in nodes] == [0, 0]
    assert files_in(workspace.folder / "simple") == ["fit-x-0.txt", "fit-x-1.txt"]
    assert the_run(workspace).ranks == 2


def test_a_spawned_rank_that_fails_reports(workspace):
    script = """
    class Failing(Net):
        def on_fit_end(self):
            raise KeyError
    if __name__ == "__main__":
        trainer_with(profilers()[0], strategy="ddp_spawn", devices=1).fit(Failing(), loader(3))
    """
    assert workspace.python(workspace.write(SCRIPT, ALL_KINDS, script), **LOOPBACK).returncode == 1
    assert "run_training_batch" in (workspace.folder / "simple/fit-x.txt").read_text()


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_ends_the_fit_as_it_does_without_us_and_leaves_reports(workspace, name):
    script = f"""
    class Signalling(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if index == 3:
                os.kill(os.getpid(), signal.{name})
                time.sleep(0.1)
        def on_exception(self, trainer, module, exception):
            print(type(exception).__name__, trainer.global_step, end=" ")
    for profiler in [None, *profilers()]:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            trainer_with(profiler, callbacks=[Signalling()]).fit(Net(), loader(50))
        except SystemExit as ending:
            print(ending.code)
        else:
            print("returned")
    """
    done = workspace.python(workspace.write(SCRIPT, ALL_KINDS, script))
    expected = "KeyboardInterrupt 3 1" if name == "SIGINT" else "SIGTERMException 4 None"
    if name == "SIGINT" and lightning.__version__.startswith("2.2."):
        expected = "KeyboardInterrupt 3 returned"  # as it does without us
    assert (done.returncode, done.stdout.splitlines()) == (0, [expected] * 6), done.stderr
    for kind in ("simple", "advanced", "pytorch"):
        assert "run_training_batch" in (workspace.folder / kind / "fit-x.txt").read_text()
    assert the_run(workspace).status == "interrupted" and "fit: interrupted" in done.stderr


def test_lightning_cli_builds_them_from_yaml(workspace):
    script = """
    from lightning.pytorch.cli import LightningCLI
    class Model(Net):
        def __init__(self):
            super().__init__()
        def train_dataloader(self):
            return loader(8)
    for name in ("stepwatch", "pytorch"):
        LightningCLI(Model, args=["fit", "--config", f"{name}.yaml"])
    """
    for name, arguments in {
        "Stepwatch": '{out: out, log_phases: true, schedule: "wait=1,warmup=1,active=2,repeat=1"}',
        "PyTorch": "{dirpath: traces, row_limit: 5}\n    dict_kwargs: {record_shapes: true}",
    }.items():
        text = "trainer:\n  max_epochs: 1\n  profiler:\n"
        text += f"    class_path: stepwatch.lightning.{name}Profiler"
        workspace.write(f"{text}\n    init_args: {arguments}\n", name=f"{name.lower()}.yaml")
    done = workspace.python(workspace.write(SCRIPT, script))
    assert done.returncode == 0, done.stderr
    assert (workspace.report().steps.count, workspace.report().windows.captured) == (8, 1)
    assert len(files_in(workspace.folder / "traces")) == 1
    saved = next(workspace.folder.rglob("config.yaml")).read_text()
    assert "class_path: stepwatch.lightning." in saved and "lightning._" not in saved


def test_weights_are_bit_identical_under_stepwatch_run_with_two_ranks(workspace):
    script = """
    class Training(Net):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())
    torch.manual_seed(0)
    trainer, model = trainer_with(strategy="ddp", devices=2, num_sanity_val_steps=2), Training()
    trainer.fit(model, loader(12, shuffle=True), loader(4))
    trainer.is_global_zero and print([x.tolist() for x in model.parameters()], torch.rand(1).item())
    """
    script = workspace.write(SCRIPT, script, LEAVE)
    ours, bare = (run(script, **LOOPBACK).stdout for run in (workspace.run, workspace.python))
    assert ours[ours.index("[[") :] == bare[bare.index("[[") :]  # gloo may print first
    report = workspace.json_report()
    assert (report["stage"], report["ranks"], report["steps"]["count"]) == ("fit", 2, 6)
    assert report["other_stages"][0]["stage"] == "sanity_check"


def test_the_examples(workspace):
    done = workspace.python(str(EXAMPLES / "lightning_classifier.py"))
    assert "fit: complete" in done.stderr and "test: complete" in done.stderr
    workspace.run(str(EXAMPLES / "lightning_gan.py"))
    steps = json.loads(workspace.stepwatch("report", "out", "--json").stdout)["steps"]
    assert steps["count"] == steps["updates"] > 0
