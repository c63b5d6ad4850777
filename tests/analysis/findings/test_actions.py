"""Each kind's advice as data. Those that need the real clock are in test_causes.py."""

import gc
import io
import json
import pickle

import lightning.pytorch as pl
import pytest
import torch
from action_parts import changes
from harness import STORED
from lightning_parts import QUIET, Net, loader, ticking
from loop_parts import Parts
from msgspec.structs import replace
from simulated_ranks import write_job

import stepwatch
from stepwatch.analysis.findings import communication, device_sync, transfer
from stepwatch.analysis.findings import input as slow_input
from stepwatch.analysis.findings.input import InputEvidence
from stepwatch.analysis.ranks.collectives import BUFFERS, SHARDS
from stepwatch.analysis.run.batch_source import BatchSource
from stepwatch.analysis.run.loader_model import Pipeline
from stepwatch.analysis.run.trainer_options import OPTIONS
from stepwatch.analysis.schema.parts import Finding, Scaled
from stepwatch.render.json import as_json
from stepwatch.store.records import LoaderSettings
from stepwatch.store.rows import DATA, FORWARD, GC

SAFE_EDIT, RISKY_EDIT, MANUAL = ("code", False), ("code", True), ("manual", False)
LARGER_BATCHES = ("batch_size", None, Scaled(2), True)


def slow_save(tick, ms):
    class Slow:
        def __reduce__(self):
            tick(ms)
            return int, ()

    return Slow()


def save(parts, step):
    if step % 20 == 19:
        torch.save(slow_save(parts.tick, 200), io.BytesIO())


def validate(parts, step):
    if step % 50 == 49:
        with torch.no_grad():
            for x in parts.loader(50):
                parts.model(x)


def collect(parts, step):
    if step % 50 == 10:
        gc.callbacks.append(lambda stage, _: parts.tick(500 * (stage == "start")))
        gc.collect()
        gc.callbacks.pop()


@pytest.fixture
def finding_of(clock, recorded):
    def train(after=lambda parts, step: None, work=None, **options):
        parts = Parts(clock, work)
        with recorded(sample_rate=0) as profiler:
            parts.optimizer = type(parts.optimizer)(parts.model.parameters(), **options)
            for step, x in enumerate(parts.loader(200, data_ms=0)):
                parts.train_on(x)
                after(parts, step)
        (finding,) = profiler.report().findings
        return finding

    return train


@pytest.mark.parametrize(
    ("after", "kind", "expected", "gain"),
    [
        (save, "checkpoint", [SAFE_EDIT], 0.4),
        (validate, "validation", [RISKY_EDIT], 0.4),
        (
            collect,
            "gc",
            [("gc.freeze", None, True, False), ("gc.set_threshold", None, 100_000, False)],
            0.45,
        ),
        (lambda parts, step: step % 50 == 24 and parts.tick(500), "spikes", [MANUAL], None),
        (lambda parts, step: parts.tick(step / 10), "slowdown", [SAFE_EDIT], None),
        (lambda parts, step: parts.tick(10), "host_code", [MANUAL], None),
    ],
)
def test_in_a_plain_loop(finding_of, after, kind, expected, gain):
    finding = finding_of(after)
    assert (finding.kind, changes(finding)) == (kind, expected)
    assert finding.advice_saving_share == pytest.approx(gain, abs=0.01)


def test_a_change_to_the_code_gives_its_place_and_its_words(finding_of):
    (action,) = finding_of(save).actions
    assert (action.where.function, action.where.file) == ("save", __file__)
    assert action.value == "Save 5 times less often."


@pytest.mark.parametrize(
    ("fused", "expected"),
    [(None, [("fused", None, True, False)]), (True, [LARGER_BATCHES, RISKY_EDIT])],
)
def test_only_an_optimizer_that_is_fused_already_needs_other_results(
    finding_of, clock, fused, expected
):
    finding = finding_of(work=lambda x, ms: clock.tick(32 if x == "optimizer" else ms), fused=fused)
    assert (finding.kind, changes(finding)) == ("optimizer", expected)


def test_lightnings_options_go_by_their_own_names(clock, recorded, tmp_path):
    class Saving(Net):
        def on_save_checkpoint(self, checkpoint):
            clock.tick(100)

    class Logger(pl.loggers.CSVLogger):
        def log_metrics(self, metrics, step=None):
            clock.tick(20)

    class Logs(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.log("one", 1.0)

    options = QUIET | {"enable_checkpointing": True, "logger": Logger(tmp_path)}
    callbacks = [pl.callbacks.ModelCheckpoint(tmp_path / "saved", every_n_train_steps=5), Logs()]
    with recorded(sample_rate=0) as profiler:
        trainer = pl.Trainer(
            **options, callbacks=callbacks, max_epochs=1, val_check_interval=20, log_every_n_steps=1
        )
        trainer.fit(Saving(ticking(clock)), loader(60), loader(60, ticking(clock)))
    assert {each.kind: changes(each) for each in profiler.report().findings} == {
        "checkpoint": [
            ("every_n_train_steps", None, Scaled(6), False),
            ("every_n_epochs", None, Scaled(6), False),
        ],
        "validation": [
            ("val_check_interval", None, Scaled(5), True),
            ("check_val_every_n_epoch", None, Scaled(5), True),
            ("limit_val_batches", None, Scaled(0.2), True),
        ],
        "host_code": [("log_every_n_steps", None, Scaled(10), False)],
    }


class OneStep:
    """A loop of a second, with one step."""

    floor_s, device_name, share, per_step = 0.0, "GPU", float, str


def on_input(workers=0, iterable=False, part="dataset", trainer=None, **fields):
    settings = LoaderSettings("Images", iterable, workers, 2, False, False)
    pipeline = Pipeline(settings, 0.3, 0.3, 0.4, 0.3, 0.0, 0.0, 0.0013, 16, 1, False)
    pipeline = pipeline._replace(**fields)
    waited_s, source = pipeline.waiting_s, BatchSource(part, 0, pipeline.batch_s, None, None)
    wait = InputEvidence(waited_s, waited_s, False, bool(workers), None, False, source, pipeline, 1)
    wait = wait._replace(options=OPTIONS.get(trainer, wait.options))
    return slow_input.KIND.finding(*slow_input.detect(wait, OneStep()))


THREE_WORKERS = ("num_workers", 0, 3, False)


@pytest.mark.parametrize(
    ("given", "expected", "gain"),
    [
        ({}, [THREE_WORKERS], 0.3),
        ({"cores": 2}, [("num_workers", 0, 2, False)], 0.2),
        ({"cores": 1, "batch_cpu_s": 0}, [THREE_WORKERS], 0.3),
        ({"cores": 1}, [RISKY_EDIT], None),
        (
            {"cores": 2, "torch_threads": 2},
            [("num_workers", 0, 2, False), ("torch.set_num_threads", 2, 1, False)],
            0.18,
        ),
        ({"on_device": True}, [THREE_WORKERS, ("pin_memory", False, True, False)], 0.3),
        (
            {"passes_per_step": 0.01},
            [THREE_WORKERS, ("persistent_workers", False, True, False)],
            0.3,
        ),
        ({"workers": 2, "step_s": 0.15, "waiting_s": 0.05}, [("num_workers", 2, 3, False)], 0.05),
        (
            {"workers": 8, "step_s": 0.1, "waiting_s": 0.004, "stall_s": 0.35},
            [("prefetch_factor", 2, 8, False), SAFE_EDIT],
            None,
        ),
        ({"iterable": True}, [("num_workers", 0, 3, True), RISKY_EDIT], 0.3),
        ({"loader": None}, [SAFE_EDIT, ("num_workers", None, 3, False)], 0.3),
        ({"part": "sampler"}, [SAFE_EDIT], None),
        (
            {"trainer": "transformers", "on_device": True},
            [
                ("dataloader_num_workers", 0, 3, False),
                ("dataloader_pin_memory", False, True, False),
            ],
            0.3,
        ),
        (
            {"trainer": "transformers", "workers": 4, "part": "hand-over", "batch_s": 0.1},
            [
                ("dataloader_num_workers", 4, 0, False),
                ("per_device_train_batch_size", None, Scaled(2), True),
            ],
            0.2,
        ),
    ],
)
def test_advice_on_workers_fits_the_machine_and_the_loader(given, expected, gain):
    finding = on_input(**given)
    assert changes(finding) == expected
    assert finding.advice_saving_share == pytest.approx(gain, abs=0.01)


def test_the_sentence_on_workers_says_what_there_is_now():
    assert on_input().advice == "Give the DataLoader num_workers=3 (it has 0)."
    assert on_input(cores=1).advice.startswith("More workers won't help")


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("early-item_before_loading", "device_sync", [SAFE_EDIT, SAFE_EDIT]),
        ("nan_check", "device_sync", [SAFE_EDIT, RISKY_EDIT]),
        (
            "pageable_table",
            "transfer",
            [SAFE_EDIT, ("non_blocking", None, True, False)],
        ),
        (
            "narrow_blocks",
            "launch_bound",
            [SAFE_EDIT, ("torch.compile.mode", None, "reduce-overhead", False), LARGER_BATCHES],
        ),
        ("recurrence_inference", "host_code", [SAFE_EDIT, LARGER_BATCHES]),
        ("ranks_slow_gpu", "straggler", [MANUAL]),
        ("ranks_alternating_lengths", "straggler", [RISKY_EDIT]),
        ("ranks_slow_link", "communication", [RISKY_EDIT, RISKY_EDIT]),
    ],
)
def test_on_a_gpu(name, kind, expected):
    (finding,) = stepwatch.load(STORED / "emulated-gpu" / name).report().findings
    assert (finding.kind, changes(finding)) == (kind, expected)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("_maybe_opt_step", [("fused", None, True, False)]),
        ("_inner_training_loop", [("logging_nan_inf_filter", True, False, False)]),
        ("get_metrics", [SAFE_EDIT, ("prog_bar", True, False, False)]),
        ("send_to_device", [("DataLoaderConfiguration.non_blocking", False, True, False)]),
    ],
)
def test_a_wait_in_a_trainer_names_the_option_that_removes_it(call, expected):
    evidence = device_sync.SyncEvidence(0.5, 0.3, 0.3, call, None)
    assert changes(device_sync.KIND.finding(*device_sync.detect(evidence, OneStep()))) == expected


def test_batches_in_pageable_memory_get_the_trainers_option_to_pin_them():
    evidence = transfer.TransferEvidence(0.3, "to", None, False, options=OPTIONS["transformers"])
    finding = transfer.KIND.finding(*transfer.detect(evidence, OneStep()))
    assert changes(finding)[-1] == ("dataloader_pin_memory", False, True, False)


@pytest.mark.parametrize(
    ("seen", "expected", "gain"),
    [
        ({"is_gradients": True, "stepless_share": 0.75}, [SAFE_EDIT], 0.3),
        ({"collective": BUFFERS}, [("broadcast_buffers", True, False, True)], None),
        (
            {"collective": SHARDS},
            [LARGER_BATCHES, ("reshard_after_forward", None, False, False)],
            None,
        ),
    ],
)
def test_advice_on_communication_goes_by_the_collective(seen, expected, gain):
    evidence = communication.CommunicationEvidence(0.4, 0.04, **seen)
    finding = communication.KIND.finding(*communication.detect(evidence))
    assert (changes(finding), finding.advice_saving_share) == (expected, pytest.approx(gain))


def test_the_json_has_the_same_actions_and_the_csv_keeps_its_columns(cli):
    run = STORED / "emulated-gpu" / "narrow_blocks"
    report = stepwatch.load(run).report()
    (finding,) = json.loads(as_json(report))["findings"]
    assert report.to_dict()["findings"] == [finding]
    assert finding["actions"][0]["where"] == finding["where"]
    assert finding["actions"][2] == {
        "setting": "batch_size",
        "current": None,
        "value": {"times": 2},
        "where": None,
        "changes_results": True,
        "saving_share": None,
    }
    table = cli("export", run, "--format", "csv", "--table", "findings", "--out", "-")
    assert table.splitlines()[0].endswith(
        ",advice,is_upper_bound,function,file,line,holder,since_step"
    )


def test_a_finding_is_still_built_pickled_and_hashed_as_it_was_without_actions():
    fields = ("gc", None, None, 0.5, None, "It is slow.", "Freeze it.", False)
    assert Finding(*fields).actions == []
    found = replace(Finding(*fields), actions=on_input().actions)
    assert len({found, pickle.loads(pickle.dumps(found)), Finding(*fields)}) == 2


def findings_on_ranks(folder, fault):
    write_job(folder / "out", 3, 200, fault)
    return stepwatch.load(folder / "out").report().findings


def test_a_gain_that_ranks_share_is_their_mean_in_the_actions_too(tmp_path):
    def fault(rank, ms):
        ms[:, GC] += 100 if rank == 1 else 40
        ms[:, FORWARD] += 0 if rank == 1 else 60

    (shared,) = [x for x in findings_on_ranks(tmp_path, fault) if x.kind == "gc"]
    assert changes(shared)[1][0] == "gc.set_threshold" and "which has the most" in shared.evidence
    assert shared.actions[1].saving_share == pytest.approx(0.9 * 60 / 200, abs=0.01)


def test_a_straggler_takes_its_reasons_actions_but_not_their_savings(tmp_path):
    def fault(rank, ms):
        ms[:, GC] += 100 * (rank == 1)

    (finding,) = findings_on_ranks(tmp_path, fault)
    assert (finding.kind, finding.advice_saving_share) == ("straggler", None)
    assert [each[0] for each in changes(finding)] == ["gc.freeze", "gc.set_threshold"]


def test_ranks_that_take_turns_at_slow_batches_are_told_to_fetch_further_ahead(tmp_path):
    def fault(rank, ms):
        ms[rank::3, DATA] += 100

    (finding,) = findings_on_ranks(tmp_path, fault)
    assert changes(finding) == [SAFE_EDIT, ("prefetch_factor", None, Scaled(2), False)]
