"""StepwatchProfiler, and Trainers that are recorded with no change."""

import copy
import pickle
import time

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from harness import notes_of, phases_ms
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.profilers import SimpleProfiler
from lightning_parts import MS, Net, Parts, loader, run_stage, ticking, trainer_with
from simulated_device import SimulatedDevice

import stepwatch
from stepwatch.lightning import StepwatchProfiler

pytestmark = pytest.mark.slow


@pytest.fixture
def profiler():
    return StepwatchProfiler("out", quiet=True)


def calls(report):
    return {span.name: span.calls for span in report.spans}


def step_ms(steps, rounds=1, updates=None):
    updates = steps * rounds if updates is None else updates
    work = {name: steps * rounds * MS[name] for name in ("forward", "backward")}
    return {"data": steps * MS["data"], **work, "optimizer": updates * MS["optimizer"]}


@pytest.mark.parametrize("package", [pl, pytorch_lightning])
@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize(
    ("manual", "cycle", "updates", "expected"),
    [
        (False, 1, 12, step_ms(12)),
        (False, 4, 4, step_ms(12, updates=4)),
        (2, 1, 12, step_ms(12, 2)),
    ],
)
def test_phases(clock, recorded, profiler, package, is_given, manual, cycle, updates, expected):
    model = type("Net", (Parts, package.LightningModule), {})(ticking(clock), manual)
    options = {"max_epochs": 2, "accumulate_grad_batches": cycle, "num_sanity_val_steps": 2}
    loaders = loader(6, model.spend), loader(3, model.spend)
    if is_given:
        trainer_with(profiler, package, **options).fit(model, *loaders)
    else:
        with recorded() as profiler:
            trainer_with(None, package, **options).fit(model, *loaders)
    report = profiler.report()
    assert expected | {"validation": 6 * 7} == phases_ms(report)
    steps = report.steps
    assert (steps.count, steps.updates, steps.validation_batches) == (12, updates, 6)
    assert steps.samples_per_s and report.stage == "fit" and report.status == "complete"
    assert calls(report)["[LightningModule]Net.training_step"] == 12
    assert calls(report)["[Strategy]SingleDeviceStrategy.validation_step"] == 6
    (check,) = report.other_stages
    assert (check.stage, check.steps.count) == ("sanity_check", 2)
    assert phases_ms(check) == {"data": 6, "forward": 8}
    assert report.notes == []


def test_a_closure_that_runs_many_times_is_one_step(profiler):
    model = Net()
    model.configure_optimizers = lambda: torch.optim.LBFGS(model.parameters(), max_iter=3)
    trainer_with(profiler).fit(model, loader(5))
    report = profiler.report()
    assert (report.steps.count, report.steps.updates) == (5, 5)
    assert calls(report)["[LightningModule]Net.training_step"] > 5


def test_a_source_with_no_length_and_no_loader(clock, profiler):
    def stream():
        for _ in range(6):
            clock.tick(MS["data"])
            yield torch.ones(2, 4)

    trainer_with(profiler).fit(Net(ticking(clock)), stream())
    report = profiler.report()
    # Lightning fetches the first before it has told any profiler of fetches.
    assert report.steps.count == 6 and step_ms(6) | {"data": 5 * 3} == phases_ms(report)


@pytest.mark.parametrize(("taken", "has_rate"), [(1, True), (2, False)])
def test_a_step_that_fetches_for_itself(clock, profiler, taken, has_rate):
    class Fetching(Net):
        def training_step(self, dataloader_iter):
            return self.loss(sum(next(dataloader_iter)[0] for _ in range(taken)))

    trainer_with(profiler).fit(Fetching(ticking(clock)), loader(12 * taken, ticking(clock)))
    report = profiler.report()
    assert report.steps.count == 12
    assert step_ms(12) | {"data": 12 * taken * 3} == phases_ms(report)
    assert report.steps.samples_per_s == (pytest.approx(2 / 0.017) if has_rate else None)


@pytest.mark.parametrize("is_given", [True, False])
def test_each_stage_has_its_own_clock_and_report(clock, recorded, profiler, is_given, workspace):
    def run(trainer):
        model = Net(ticking(clock))
        for stage, batches in {"fit": 6, "validate": 3, "test": 4, "predict": 5}.items():
            clock.tick(3000)
            getattr(trainer, stage)(model, loader(batches, model.spend))

    if is_given:
        run(trainer_with(profiler))
    else:
        with recorded() as profiler:
            run(trainer_with())
    report = profiler.report()
    assert phases_ms(report) == step_ms(6) and report.startup_s == (0 if is_given else 3)
    others = {each.stage: each for each in report.other_stages}
    assert [(x, each.steps.count) for x, each in others.items()] == [
        ("validate", 3),
        ("test", 4),
        ("predict", 5),
    ]
    test = profiler.report("test")
    assert phases_ms(test) == {"data": 12, "forward": 16} and test.startup_s == 0
    assert test.to_dict() == others["test"].to_dict() and test.notes == []
    assert not any("training_step" in name for name in calls(test))
    assert not any("test_step" in name for name in calls(report))
    text = workspace.stepwatch("report", str(profiler.out)).stdout
    assert all(f"{stage}: complete" in text for stage in ("fit", *others))
    assert max(map(len, text.splitlines())) <= 80
    wrong = workspace.stepwatch("report", str(profiler.out), "--stage", "tset")
    assert wrong.returncode == 2 and "Give one of fit, validate, test, predict" in wrong.stderr


def test_every_hook_appears_under_its_owner(clock, profiler):
    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return loader(4)

        def val_dataloader(self):
            return loader(2)

    class Waiting(pl.Callback):
        state_key = "Waiting"

        def __init__(self, ms):
            self.ms = ms

        def on_train_batch_end(self, *args):
            clock.tick(self.ms)

    class Saving(Net):
        def on_save_checkpoint(self, checkpoint):
            clock.tick(50)

    callbacks = [Waiting(1), Waiting(10), EarlyStopping("val_loss"), ModelCheckpoint("saved")]
    trainer_with(profiler, callbacks=callbacks, enable_checkpointing=True).fit(Saving(), Data())
    report = profiler.report()
    total_ms = {span.name: span.total_s * 1e3 for span in report.spans}
    assert total_ms["[Callback]Waiting.on_train_batch_end"] == pytest.approx(4)
    assert total_ms["[Callback]Waiting#2.on_train_batch_end"] == pytest.approx(40)
    assert phases_ms(report) == {"hooks": 44, "checkpoint": 50}
    assert total_ms.keys() >= {
        "[Callback]EarlyStopping{'monitor': 'val_loss', 'mode': 'min'}.on_validation_start",
        "[LightningDataModule]Data.train_dataloader",
        "[Strategy]SingleDeviceStrategy.backward",
        "[LightningModule]Saving.configure_optimizers",
    }


class SlowLogger(pl.loggers.Logger):
    name, version = "slow", 0

    def __init__(self, seconds=0.0):
        super().__init__()
        self.seconds, self.logged = seconds, []

    def log_hyperparams(self, *args, **kwargs):
        pass

    def log_metrics(self, metrics, step=None):
        time.sleep(self.seconds)
        self.logged.append((step, metrics))


class SlowCallback(pl.Callback):
    def on_train_start(self, *args):
        time.sleep(0.4)

    def on_train_batch_end(self, *args):
        time.sleep(0.03)


class Logging(Net):
    def training_step(self, x, batch_idx):
        self.log("loss", loss := self.loss(x))
        return loss


@pytest.mark.parametrize("sample_rate", [None, 0])
@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"callbacks": [SlowCallback()]}, "[Callback]SlowCallback.on_train_batch_end"),
        ({"logger": SlowLogger(0.03)}, "[Logger]SlowLogger.log_metrics"),
    ],
)
def test_a_slow_callback_or_logger_is_named(options, name, sample_rate):
    profiler = StepwatchProfiler("out", quiet=True, sample_rate=sample_rate)
    trainer_with(profiler, log_every_n_steps=1, **options).fit(Logging(), loader(30))
    (finding,) = profiler.report().findings
    assert finding.kind == "host_code" and finding.evidence.startswith(name)
    assert finding.saving_share > 0.4
    assert sample_rate == 0 or finding.where.function == name.rpartition(".")[2]


def test_phase_times_go_to_the_logger(clock):
    logger, profiler = SlowLogger(), StepwatchProfiler("out", quiet=True, log_phases=True)
    trainer = trainer_with(profiler, logger=logger, log_every_n_steps=5)
    trainer.fit(Net(ticking(clock)), loader(12, ticking(clock)))
    assert [step for step, _ in logger.logged] == [4, 9]
    for _, metrics in logger.logged:
        assert metrics["stepwatch/backward_s"] == pytest.approx(0.007)
        assert metrics["stepwatch/step_s"] == pytest.approx(0.017)


def test_the_users_own_actions_are_spans(clock, profiler):
    class Timed(Net):
        def training_step(self, x, batch_idx):
            with self.trainer.profiler.profile("mine") as name:
                clock.tick(2)
            assert name == "mine"
            return self.loss(x)

    trainer_with(profiler).fit(Timed(), loader(3))
    (span,) = [each for each in profiler.report().spans if each.name == "mine"]
    assert (span.calls, span.total_s) == (3, pytest.approx(0.006))


def test_the_users_profiler_works_beside_a_recording(recorded):
    def look(trainer, *args):
        assert isinstance(trainer.profiler, SimpleProfiler) and trainer.profiler.recorded_durations
        assert type(copy.deepcopy(trainer.profiler)) is SimpleProfiler
        assert b"stepwatch" not in pickle.dumps(trainer.profiler)

    def counts(profiler):
        model = Net()
        trainer = trainer_with(profiler, callbacks=[LambdaCallback(on_train_epoch_end=look)])
        trainer.fit(model, loader(3), loader(2))
        assert trainer.profiler is profiler
        return {name: len(each) for name, each in profiler.recorded_durations.items()}

    alone = counts(SimpleProfiler())
    with recorded() as outer:
        assert counts(SimpleProfiler()) == alone
    assert calls(outer.report()).items() >= alone.items()


def test_it_is_counted_once_inside_another_recording(recorded, profiler):
    with recorded() as outer:
        run_stage(trainer_with(profiler), "fit", Net())
    for report in (outer.report(), profiler.report()):
        assert report.steps.count == calls(report)["run_training_batch"] == 6


def test_nothing_stays_patched_or_in_the_way(profiler):
    watched = (pl.Trainer, pl.loops._EvaluationLoop, pl.trainer.call, SlowLogger)
    before = [dict(vars(each)) for each in watched]
    run_stage(trainer_with(profiler, logger=SlowLogger()), "fit", Net())
    assert [dict(vars(each)) for each in watched] == before


def test_a_taken_folder_is_left_alone(profiler, capfd):
    run_stage(trainer_with(profiler), "fit", Net())
    run_stage(trainer_with(again := StepwatchProfiler("out")), "fit", Net(), batches=3)
    assert again.out.name == "out-2" and "already holds a run" in capfd.readouterr().err
    assert (profiler.report().steps.count, again.report().steps.count) == (6, 3)


def test_misuse():
    with pytest.raises(TypeError, match="sampel_rate"):
        StepwatchProfiler(sampel_rate=1)
    with pytest.raises(ValueError, match="local folder"):
        StepwatchProfiler("memory://x")
    with pytest.raises(ValueError, match="no trainer has run"):
        StepwatchProfiler().report()
    with pytest.raises(ValueError, match="can't record into"):
        run_stage(trainer_with(StepwatchProfiler(__file__ + "/out")), "fit", Net())


def test_the_tuner_is_a_stage_apart(profiler):
    model, trainer = Net(), trainer_with(profiler)
    model.lr = 0.1
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), model.lr)
    pl.tuner.Tuner(trainer).lr_find(model, loader(30), num_training=20, early_stop_threshold=None)
    trainer.fit(model, loader(30))
    assert (profiler.report().steps.count, profiler.report("tune").steps.count) == (30, 20)


def test_windows_belong_to_their_stage_and_name_modules_from_the_model():
    class Direct(Net):
        def test_step(self, x):
            self.layer(x)

    profiler = StepwatchProfiler("out", quiet=True, operators=True)
    trainer, model = (
        trainer_with(profiler, num_sanity_val_steps=2, accumulate_grad_batches=4),
        Direct(),
    )
    run_stage(trainer, "fit", model, batches=14)
    run_stage(trainer, "test", model, batches=10)
    fit, test = profiler.report(), profiler.report("test")
    assert [(x.first_step, x.steps) for x in (*fit.windows.kept, *test.windows.kept)] == [
        (8, 4),
        (5, 3),
    ]
    assert "Direct.layer.0" in [each.path for each in test.modules]
    assert not any("Backward" in each.name for each in test.operators)
    assert fit.windows.flops_per_step == 176 and "never began" not in notes_of(fit)


def test_device_time_goes_to_the_trainers_phases(clock, monkeypatch, profiler):
    device = SimulatedDevice(clock, monkeypatch)

    def spend(part):
        clock.tick(1)
        if part != "data":
            device.launch(part, 10 * MS[part])

    waiting = LambdaCallback(on_train_batch_end=lambda *args: (device.wait(), clock.tick(0.1)))
    trainer = trainer_with(profiler, callbacks=[waiting], max_epochs=2)
    trainer.fit(Net(spend), loader(20, spend), loader(3, spend))
    device.wait()
    phases = profiler.report().phases
    assert phases["hooks"].share > 0.8 and phases["hooks"].device_s < 0.01
    for name in ("forward", "backward", "optimizer"):
        assert phases[name].device_s == pytest.approx(40 * MS[name] / 100, rel=0.1)
    assert phases["validation"].device_s >= 3 * MS["evaluation"] / 100
    assert device.offences == []


def test_fabric_is_a_plain_loop(clock, recorded):
    from lightning.fabric import Fabric

    net, fabric = Net(ticking(clock)), Fabric(accelerator="cpu")
    with recorded() as profiler:
        _, optimizer = fabric.setup(net.layer, *net.configure_optimizers())
        for x in fabric.setup_dataloaders(loader(6, net.spend)):
            fabric.backward(net.loss(x))
            optimizer.step()
    report = profiler.report()
    assert (report.steps.count, report.stage) == (6, None) and phases_ms(report) == step_ms(6)


def test_a_loop_of_the_scripts_after_a_fit_is_still_seen(clock, recorded):
    with recorded() as profiler:
        with stepwatch.span("before"):
            clock.tick(1)
        trainer_with().fit(model := Net(ticking(clock)), loader(3, model.spend))
        (optimizer,) = model.configure_optimizers()
        for x in loader(4, model.spend):
            model.loss(x).backward()
            optimizer.step()
    report = profiler.report()
    assert report.steps.count == 7 and phases_ms(report) == step_ms(7) and "before" in calls(report)


def test_deleting_old_checkpoints_is_part_of_saving(profiler):
    class SlowDisk(pl.plugins.TorchCheckpointIO):
        def remove_checkpoint(self, path):
            time.sleep(0.04)

    saver = ModelCheckpoint("saved", every_n_train_steps=1)
    options = {"callbacks": [saver], "plugins": [SlowDisk()], "enable_checkpointing": True}
    trainer_with(profiler, **options).fit(Net(), loader(25))
    (finding,) = profiler.report().findings
    assert finding.kind == "checkpoint" and finding.saving_share > 0.6
    assert "every_n_train_steps" in finding.advice


def test_each_slow_hook_of_a_callback_has_its_own_finding(profiler):
    callback = LambdaCallback(
        on_train_batch_end=lambda *args: time.sleep(0.02),
        on_train_epoch_end=lambda *args: time.sleep(0.2),
    )
    trainer_with(profiler, callbacks=[callback], max_epochs=2).fit(Net(), loader(20))
    batch, epoch = profiler.report().findings
    assert "on_train_batch_end" in batch.evidence and "on_train_epoch_end" in epoch.evidence
    assert batch.saving_share > epoch.saving_share and epoch.advice_saving_share is None


@pytest.mark.parametrize("shares_the_profiler", [False, True])
def test_a_trainer_inside_a_callback_is_that_callbacks_time(clock, profiler, shares_the_profiler):
    def probe(*args):
        trainer_with(profiler if shares_the_profiler else None).fit(Net(ticking(clock)), loader(5))

    trainer = trainer_with(
        profiler, callbacks=[LambdaCallback(on_train_epoch_end=probe)], max_epochs=2
    )
    trainer.fit(Net(ticking(clock)), loader(3, ticking(clock)))
    report = profiler.report()
    assert (report.status, report.steps.count, report.steps.updates) == ("complete", 6, 6)
    assert phases_ms(report) == step_ms(6) | {"hooks": 2 * 5 * 14}


def test_short_calls_add_up_and_the_last_gives_the_status(clock, profiler):
    with pytest.raises(ZeroDivisionError):
        trainer_with(profiler).fit(Net(lambda part: 1 / 0), loader(1))
    for _ in range(5):
        trainer_with(profiler).fit(Net(ticking(clock)), loader(6, lambda part: clock.tick(40)))
    report = profiler.report()
    assert (report.status, report.steps.count, report.findings[0].kind) == ("complete", 30, "input")
