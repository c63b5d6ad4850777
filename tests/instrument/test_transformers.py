"""The transformers Trainer, and loops that use Accelerate."""

import copy
import gc
import pickle
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from harness import notes_of, phases_ms
from lightning_parts import MS, Net, Optimizer, loader, nothing, ticking
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from stepwatch.instrument.versions import version_of
from stepwatch.transformers import StepwatchCallback

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


LENGTH = 8


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(True)


class Texts(torch.utils.data.Dataset):
    def __init__(self, batches, spend):
        self.size, self.spend = 2 * batches, spend

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index

    def collate(self, indices):
        self.spend("data")
        ids = torch.tensor(indices)[:, None].repeat(1, LENGTH) % 10
        return {"input_ids": ids, "labels": ids}


def trainer_with(callbacks, spend=nothing, batches=12, kind=Trainer, **arguments):
    def after_forward(module, inputs, output):
        spend("forward" if module.training else "evaluation")
        if module.training:
            output.loss.register_hook(lambda _: spend("backward"))

    config = GPT2Config(vocab_size=10, n_positions=LENGTH, n_embd=8, n_layer=1, n_head=1)
    model, texts = GPT2LMHeadModel(config), Texts(batches, spend)
    model.register_forward_hook(after_forward)
    optimizer = Optimizer(model.parameters(), spend)
    optimizer.param_groups[0]["lr"] = 0.1
    defaults = {"save_strategy": "no", "num_train_epochs": 1, "disable_tqdm": True, "use_cpu": True}
    defaults["report_to"] = []  # transformers 4 reports to all that is installed
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    return kind(
        model,
        TrainingArguments("saved", remove_unused_columns=False, **defaults | sizes | arguments),
        texts.collate,
        texts,
        Texts(3, spend),
        callbacks=callbacks,
        optimizers=(optimizer, None),
    )


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize("cycle", [1, 4, 5])
def test_phases(clock, recorded, is_given, cycle):
    class Logging(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            clock.tick(11 * ("loss" in logs))

    class Saving(Trainer):
        def save_model(self, *args, **kwargs):
            super().save_model(*args, **kwargs)
            clock.tick(50)
            done["saves"] += 1

    def spend(part):
        clock.tick(MS[part])
        done[part] += 1

    done = Counter()
    profiler = StepwatchCallback("out", quiet=True)
    trainer = trainer_with(
        [Logging(), *[profiler] * is_given],
        spend,
        kind=Saving,
        gradient_accumulation_steps=cycle,
        num_train_epochs=2,
        logging_steps=2,
        eval_strategy="epoch",
        save_strategy="epoch",
    )
    if is_given:
        trainer.train()
    else:
        with recorded() as profiler:
            trainer.train()
    report, updates = profiler.report(), trainer.state.global_step
    steps, batches = report.steps, done["forward"]
    # Older Trainers may stop within an epoch, and save once more at the end.
    assert version_of("transformers") < (5, 0) or (batches, done["data"], done["saves"]) == (
        24,
        30,
        2,
    )
    assert (steps.count, steps.updates, steps.validation_batches) == (batches, updates, 6)
    assert phases_ms(report) == {
        **{name: batches * MS[name] for name in ("forward", "backward")},
        "data": (done["data"] - 6) * MS["data"],
        "optimizer": updates * MS["optimizer"],
        "hooks": updates // 2 * 11,
        "validation": 6 * 7,
        "checkpoint": done["saves"] * 50,
    }
    assert steps.tokens_per_s == pytest.approx(steps.samples_per_s * LENGTH)
    in_groups = hasattr(Trainer, "get_batch_samples")
    assert report.stage == "train"
    assert ("fetched ahead" in notes_of(report)) == (cycle > 1 and in_groups)
    assert ("This Trainer has no" in notes_of(report)) == (not in_groups)
    assert "tokens/s" in str(report)


def test_evaluate_and_predict_are_stages(clock, recorded, capfd):
    trainer = trainer_with([callback := StepwatchCallback("out")], ticking(clock))
    with recorded() as outer:
        trainer.train()
        trainer.evaluate()
        trainer.predict(Texts(5, nothing))
    for report in (callback.report(), outer.report()):
        assert report.steps.count == 12
        evaluate, predict = report.other_stages
        assert (evaluate.stage, predict.stage, predict.steps.count) == ("evaluate", "predict", 5)
        assert phases_ms(evaluate) == {"data": 3 * 3, "forward": 3 * 4}
    assert "predict: complete" in capfd.readouterr().err


@pytest.mark.parametrize("limit", [{"max_steps": 5}, {"num_train_epochs": 2}])
def test_loading_the_best_model_is_no_part_of_the_last_step(clock, limit):
    class Loading(Trainer):
        def _load_best_model(self):
            loads.append(clock.tick(1000))

    callback, loads = StepwatchCallback("out", quiet=True), []
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    trainer_with([callback], ticking(clock), 3, Loading, **options | limit).train()
    report = callback.report()
    assert loads and report.steps.count == limit.get("max_steps", 6) and report.loop_s < 1


def test_a_slow_callback_is_named():
    class Slow(TrainerCallback):
        def __init__(self, seconds):
            self.seconds = seconds

        def on_step_end(self, *args, **kwargs):
            time.sleep(self.seconds)

    callback = StepwatchCallback("out", quiet=True)
    trainer_with([Slow(0), Slow(0.04), callback], batches=25).train()
    finding = callback.report().findings[0]
    assert finding.evidence.startswith("[Callback]Slow#2.on_step_end")
    assert (finding.kind, finding.where.function) == ("host_code", "on_step_end")


def test_an_exception_leaves_a_report_and_a_dropped_callback_no_patch():
    class Failing(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 3:
                pickle.loads(pickle.dumps(copy.deepcopy(callbacks[1])))
                raise KeyError

    callbacks = [Failing(), StepwatchCallback("out", quiet=True)]
    with pytest.raises(KeyError):
        trainer_with(callbacks).train()
    report = callbacks.pop().report()
    assert (report.status, report.steps.count) == ("failed", 3)
    gc.collect()
    assert not any(hasattr(x, "__wrapped__") for x in (Trainer.train, Trainer.training_step))


def test_callbacks_that_replace_one_another_add_no_more_patches():
    callback, patched = StepwatchCallback("out", quiet=True), Trainer.train
    for _ in range(3):
        callback = StepwatchCallback("out", quiet=True)
    assert Trainer.train is patched
    trainer_with([callback], batches=5).train()
    assert callback.report().steps.count == 5


def test_a_window_holds_whole_updates():
    callback = StepwatchCallback("out", quiet=True, operators=True)
    trainer_with([callback], batches=20, gradient_accumulation_steps=4).train()
    report = callback.report()
    assert [(x.first_step, x.steps) for x in report.windows.kept] == [(8, 4)]
    assert "GPT2LMHeadModel.transformer.h.0.attn" in [each.path for each in report.modules]
    assert report.windows.flops_per_s


@pytest.mark.parametrize("cycle", [1, 3])
def test_an_accelerate_loop(clock, recorded, cycle):
    net, accelerator = Net(ticking(clock)), Accelerator(cpu=True, gradient_accumulation_steps=cycle)
    optimizer = Optimizer(net.parameters(), net.spend)
    with recorded() as profiler:
        prepared = accelerator.prepare(net.layer, optimizer, loader(12, net.spend))
        for _ in range(2):
            for x in prepared[2]:
                with accelerator.accumulate(prepared[0]):
                    accelerator.backward(net.loss(x))
                    prepared[1].step()
    report = profiler.report()
    assert (report.steps.count, report.steps.updates) == (24, 24 // cycle)
    work = {name: 24 * MS[name] for name in ("data", "forward", "backward")}
    assert phases_ms(report) == work | {"optimizer": 24 // cycle * MS["optimizer"]}


def test_the_example_under_stepwatch_run_with_a_tiny_model(workspace):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 0, "the": 1}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="?").save_pretrained("tiny")
    config = GPT2Config(vocab_size=2, n_embd=8, n_layer=1, n_head=1)
    GPT2LMHeadModel(config).save_pretrained("tiny")
    example = Path(__file__).parents[2] / "examples/transformers_finetune.py"
    done = workspace.run(str(example), "--model", "tiny", "--steps", "3")
    assert done.stderr.count("train: complete") == 2
    assert (workspace.report().steps.count, workspace.report().steps.updates) == (6, 3)


def test_metrics_are_no_part_of_an_evaluations_last_step(clock):
    trainer = trainer_with([callback := StepwatchCallback("out", quiet=True)], ticking(clock))
    trainer.compute_metrics = lambda outputs: clock.tick(1000) or {}
    trainer.evaluate()
    assert callback.report().steps.p95_s < 0.01
