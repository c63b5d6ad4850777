"""Findings that name a function, on the real clock. Faults are too large for noise to hide."""

import contextlib
import gzip
import io
import pickle
import queue
import threading
import time

import pytest
import torch
from action_parts import changes
from harness import TINY_MODEL, notes_of
from torch.utils.data import DataLoader

pytestmark = pytest.mark.slow

STEPS = 60


@pytest.fixture(autouse=True)
def back_to_one_thread():
    yield
    torch.set_num_threads(1)


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.01)

    def update(self, x):
        self(x).sum().backward()
        self.optimizer.step()


def loader(steps=STEPS):
    return DataLoader(torch.ones(steps, 4))


def upload(seconds=0.015):
    time.sleep(seconds)


def top(profiler):
    assert "The check for" not in notes_of(profiler.report())
    finding = profiler.report().findings[0]
    assert changes(finding)
    return finding.kind, finding.where and finding.where.function


def test_the_report_opens_with_the_verdict(recorded):
    with recorded() as profiler:
        model = Model()
        for x in loader():
            model.update(x)
            upload()
    assert top(profiler) == ("host_code", "upload")
    lines = str(profiler.report()).splitlines()
    assert lines[2].startswith("Verdict") and lines[4].startswith("1. Python code in the loop")
    assert f"upload (test_causes.py:{upload.__code__.co_firstlineno + 1})" in lines[5]
    assert max(map(len, lines[:-1])) <= 80


def test_a_generator_is_input_though_no_fetch_is_seen(recorded):
    def read_shards():
        for _ in range(STEPS):
            upload()
            yield torch.ones(2, 4)

    with recorded() as profiler:
        model = Model()
        for x in read_shards():
            model.update(x)
    assert top(profiler) == ("input", "upload")


def test_a_loop_of_backward_passes_alone_is_judged(recorded):
    with recorded(sample_rate=200) as profiler:
        weight = torch.ones(4, requires_grad=True)
        for _ in range(STEPS):
            weight.sum().backward()
            upload()
    assert top(profiler) == ("host_code", "upload")
    assert "a step" in profiler.report().findings[0].evidence


def test_a_context_manager_is_no_source_of_batches(recorded):
    @contextlib.contextmanager
    def logged():
        yield
        upload()

    with recorded() as profiler:
        model = Model()
        for x in loader():
            with logged():
                model.update(x)
    assert top(profiler) == ("host_code", "upload")


def test_a_prefetching_thread_is_followed(recorded):
    batches = queue.Queue(2)

    def produce():
        for _ in range(STEPS):
            upload()
            batches.put(torch.ones(2, 4))

    with recorded() as profiler:
        model = Model()
        # The model's line is found from samples, so some must fall in it.
        model.register_forward_pre_hook(lambda *_: time.sleep(0.003))
        threading.Thread(target=produce).start()
        for _ in range(STEPS):
            x = batches.get()
            model.update(x)
    assert top(profiler) == ("input", "upload")


def test_work_around_a_save_is_part_of_the_checkpoint(recorded):
    def archive(model):
        stream = io.BytesIO()
        torch.save(model.state_dict(), stream)
        gzip.compress(stream.getvalue())
        upload(0.2)

    with recorded() as profiler:
        model = Model()
        for step, x in enumerate(loader()):
            model.update(x)
            if step % 10 == 5:
                archive(model)
    assert top(profiler) == ("checkpoint", "upload")
    assert "spikes" not in [each.kind for each in profiler.report().findings]


def test_a_state_dict_written_by_hand_is_a_checkpoint(recorded):
    def archive(model):
        pickle.dumps(model.state_dict())
        time.sleep(0.2)

    with recorded() as profiler:
        model = Model()
        for step, x in enumerate(loader()):
            model.update(x)
            if step % 10 == 5:
                archive(model)
    assert top(profiler) == ("checkpoint", "archive")


def test_scoring_without_a_loader_or_eval_is_validation(recorded):
    @torch.no_grad()
    def score(model):
        for _ in range(10):
            model(torch.ones(500_000, 4))

    with recorded(sample_rate=300) as profiler:
        model, until = Model(), time.monotonic() + 1
        for step, x in enumerate(loader(100_000)):
            model.update(x)
            if step % 10 == 5:
                score(model)
            if step >= 400 and time.monotonic() > until:  # a shorter loop is not judged
                break
    assert top(profiler) == ("validation", "score")


@pytest.mark.parametrize("has_gradient", [False, True])
def test_tensor_code_beside_the_model_is_host_code_unless_it_has_a_gradient(recorded, has_gradient):
    def row_by_row(rows):
        return sum((row * 2).tanh().sum() for row in rows)

    with recorded() as profiler:
        model = torch.nn.Linear(512, 512)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
        for x in DataLoader([torch.ones(400, 512)] * 120, batch_size=None):
            rows = model(x)
            extra = row_by_row(rows[:, :4].repeat(3, 1) if has_gradient else x[:, :4].repeat(3, 1))
            (rows.sum() + extra).backward()
            optimizer.step()
    found = [x.where.function for x in profiler.report().findings if x.kind == "host_code"]
    assert ("row_by_row" in found) != has_gradient


def test_a_slow_sampler_is_not_sent_to_workers(recorded):
    def indices():
        for index in range(STEPS):
            upload()
            yield [index]

    with recorded() as profiler:
        model = Model()
        for x in DataLoader(torch.ones(STEPS, 4), batch_sampler=indices()):
            model.update(x)
    assert top(profiler) == ("input", "upload")
    assert "Workers don't run the sampler" in profiler.report().findings[0].advice


def test_a_recompile_gives_its_function_and_guard(recorded):
    def scale(x, mode):
        return x * len(mode)

    torch.compiler.reset()
    with recorded() as profiler:
        model, compiled = (
            Model(),
            torch.compile(scale, backend=lambda graph, _: upload(0.2) or graph),
        )
        for step, x in enumerate(loader()):
            model.update(compiled(x, "m" * (1 + step // 10)))
    torch.compiler.reset()
    assert top(profiler) == ("recompile", "scale")
    evidence = profiler.report().findings[0].evidence
    assert "again 5 times" in evidence and "mode == 'mmmmm'" in evidence
    assert changes(profiler.report().findings[0]) == [("code", True)]


def test_a_leak_comes_first_with_its_rate(workspace):
    loop = """
    kept = []
    for x in batches(200):
        train_on(x)
        kept.append(torch.ones(250_000))
        time.sleep(0.015)
    """
    workspace.run(workspace.write(TINY_MODEL, loop))
    first, second = workspace.report().findings[:2]
    assert (first.kind, first.saving_share, second.kind) == ("memory_growth", None, "host_code")
    assert "MB a step" in first.evidence or "kB a step" in first.evidence
    assert "run out in" in first.evidence and changes(first) == [("code", False)]


def test_workers_started_for_each_epoch_name_their_slow_start(workspace):
    loop = """
    def connect(worker):
        time.sleep(0.3)
    for epoch in range(6):
        for x in batches(5, num_workers=1, worker_init_fn=connect):
            train_on(x)
    """
    workspace.run(workspace.write(TINY_MODEL, loop))
    finding = workspace.report().findings[0]
    assert (finding.kind, finding.where.function) == ("loader_startup", "connect")
    assert "anew 5 times" in finding.evidence and "persistent_workers=True" in finding.advice
    assert changes(finding) == [("persistent_workers", False, True, False), ("code", False)]


def test_more_threads_than_cores(workspace):
    loop = """
    torch.set_num_threads(8)
    for x in batches(80):
        torch.nn.Conv2d(3, 16, 3)(torch.ones(32, 3, 32, 32)).relu().sum().backward()
        train_on(x)
    """
    one_core = "import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})"
    workspace.run(workspace.write(one_core, TINY_MODEL, loop))
    finding = workspace.report().findings[0]
    assert finding.kind == "oversubscription" and "8 threads on 1 core" in finding.evidence
    assert "set_num_threads(1)" in finding.advice
    assert changes(finding) == [("torch.set_num_threads", 8, 1, False)]
