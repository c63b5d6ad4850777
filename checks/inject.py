"""Raises an exception in each of stepwatch's functions in turn, while real training runs.

Training must end with the same weights, and what was written must open. Each trial is a fork, in
which the first call of one function raises, on whichever thread that is.
"""

import argparse
import contextlib
import gc
import json
import logging
import os
import random
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from types import CodeType, FrameType

import torch

import stepwatch
from stepwatch.system.unpatched import thread

_SOURCE = os.path.dirname(stepwatch.__file__) + os.sep
_TIMEOUT_S, _AT_ONCE = 60, 3
# What the script calls itself, or what stands in for a call of the script's. It can't be skipped.
_CALLS_THROUGH = {"original", "fetch", "logged", "function"}
_LISTED = Path(__file__).with_name("entry_points.txt").read_text().splitlines()
_ENTRY_POINTS = {line for line in _LISTED if not line.startswith("#")}


class Injected(Exception):
    pass


def _loader(batches: int, **options: object) -> torch.utils.data.DataLoader:
    return torch.utils.data.DataLoader(torch.randn(2 * batches, 4), 2, **options)


def _train(model: torch.nn.Module, loader: object, optimizer: torch.optim.Optimizer) -> None:
    for x in loader:

        def loss(x: torch.Tensor = x) -> torch.Tensor:
            with stepwatch.span("loss"):
                optimizer.zero_grad()
                (value := model(x).square().mean()).backward()
            return value

        optimizer.step(loss)


def plain(model: torch.nn.Module) -> None:
    options = {"functions": "loss", "on_metrics": len, "sample_rate": 1000}
    with stepwatch.profile("out", **options):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        _train(model, _loader(60), optimizer)
        _train(model, stepwatch.iterate(list(_loader(3, num_workers=1))), optimizer)
        model.eval()
        torch.save(model.state_dict(), "model.pt")
        gc.collect(0)


def windows(model: torch.nn.Module) -> None:
    schedule = stepwatch.schedule(wait=1, warmup=1, active=1, repeat=1)
    with stepwatch.profile("out", schedule=schedule, on_trace_ready=id, capture_on_slowdown=True):
        _train(model, _loader(5), torch.optim.SGD(model.parameters(), lr=0.1))


def shortage(model: torch.nn.Module) -> None:
    """The error has memory searched for its holders, and must reach the script as it is."""
    optimizer, kept = torch.optim.SGD(model.parameters(), lr=0.1), []
    with contextlib.suppress(RuntimeError), stepwatch.profile("out", quiet=True):
        for x in _loader(30):
            _train(model, [x], optimizer)
            kept.append((model(x), torch.ones(1_000_000)))
        torch.empty(1 << 60, dtype=torch.uint8)


def lightning(model: torch.nn.Module) -> None:
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def training_step(self, x: torch.Tensor) -> torch.Tensor:
            return model(x).square().mean()

        def validation_step(self, x: torch.Tensor) -> None:
            model(x)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(model.parameters(), lr=0.1)

    with stepwatch.profile("out", quiet=True):
        quiet = dict.fromkeys(["enable_progress_bar", "enable_model_summary"], False)
        Trainer(max_epochs=1, **quiet).fit(Module(), _loader(3), _loader(1))


def transformers(model: torch.nn.Module) -> None:
    from transformers import Trainer, TrainingArguments

    class Module(torch.nn.Module):
        def forward(self, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"loss": self.inner(input_ids).square().mean()}

    (module := Module()).inner, rows = model, [{"input_ids": x} for x in torch.randn(24, 4)]
    options = {"eval_strategy": "epoch", "logging_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments("saved", num_train_epochs=1, use_cpu=True, **options)
    with stepwatch.profile("out", quiet=True), contextlib.redirect_stdout(None):
        Trainer(module, arguments, train_dataset=rows, eval_dataset=rows).train()


SCENARIOS = {each.__name__: each for each in (plain, windows, shortage, lightning, transformers)}


def _name(code: CodeType) -> str:
    """Empty for what is not ours to contain."""
    if not code.co_filename.startswith(_SOURCE) or not code.co_flags & 1:  # a module or class
        return ""
    if _CALLS_THROUGH & set(code.co_freevars) or code.co_name.startswith("<"):
        return ""
    return f"{code.co_filename.removeprefix(_SOURCE)}:{getattr(code, 'co_qualname', code.co_name)}"


def _checks_options(frame: FrameType | None) -> bool:
    """Building a profiler raises on misuse, before any training."""
    while frame and frame.f_code is not stepwatch.Profiler.__init__.__code__:
        frame = frame.f_back
    return frame is not None


def _trace_every_thread(on_call: Callable[[str], None]) -> None:
    def trace(frame: FrameType, event: str, argument: object) -> None:
        # A generator that is resumed has yielded to the script, which goes on regardless.
        if frame.f_lasti <= 8 and (name := _name(frame.f_code)) and not _checks_options(frame):
            on_call(name)

    def start_traced(work: Callable[..., None], arguments: tuple[object, ...]) -> int:
        return start(lambda: (sys.settrace(trace), work(*arguments)), ())

    start, thread.start_new_thread = thread.start_new_thread, start_traced
    sys.settrace(trace)


def _trial(scenario: str, target: str | None, folder: Path) -> None:
    """In a fork. It leaves the weights, and the names of the functions that were called."""
    called: dict[str, None] = {}

    def on_call(name: str) -> None:
        is_first = name not in called
        called[name] = None
        if is_first and name == target:
            raise Injected(name)

    os.chdir(folder)
    os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT), 2)
    signal.alarm(_TIMEOUT_S)
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    _trace_every_thread(on_call)
    try:
        SCENARIOS[scenario](model)
        sys.settrace(None)
        if any(path.stat().st_size for path in Path().glob("out/*")):
            stepwatch.load("out").report()
        Path("result").write_text(json.dumps([model.weight.tolist(), list(called)]))
    except BaseException:
        traceback.print_exc()


def _run(scenario: str, targets: list[str | None], scratch: Path) -> list[Path]:
    folders, running = [Path(tempfile.mkdtemp(dir=scratch)) for _ in targets], 0
    for target, folder in zip(targets, folders, strict=True):
        if running == _AT_ONCE:
            running -= bool(os.wait())
        if not os.fork():
            try:
                _trial(scenario, target, folder)
            finally:
                os._exit(0)
        running += 1
    for _ in range(running):
        os.wait()
    return folders


def _failure(folder: Path, weights: object) -> str | None:
    said = (folder / "stderr").read_text()
    if not (folder / "result").exists():
        frames = [line for line in said.splitlines() if line.startswith(f'  File "{_SOURCE}')]
        path = " > ".join(line.rpartition(" in ")[2] for line in frames)
        return f"training stopped: {path or said[-200:] or 'it hung or crashed'}"
    if json.loads((folder / "result").read_text())[0] != weights:
        return "the weights differ"
    return "it printed a traceback" if "Traceback" in said else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--some", type=int, help="try only this many in each scenario, seeded")
    parser.add_argument("--only", default="", help="try only names that hold this")
    parser.add_argument("scenarios", nargs="*", help=f"any of {', '.join(SCENARIOS)}")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    torch.optim.SGD([torch.ones(1)])  # which imports much, and so is done before the forks
    if "lightning" in (scenarios := options.scenarios or list(SCENARIOS)):
        __import__("lightning")
        logging.disable(logging.INFO)
    if "transformers" in scenarios:
        __import__("transformers.trainer")
    gc.freeze()
    for module in ("instrument.session", "api.reports", "api.metrics", "capture.controller"):
        __import__(f"stepwatch.{module}")
    __import__("stepwatch.record.lifecycle.upload")

    tried, failures = set[str](), 0
    with tempfile.TemporaryDirectory() as scratch:
        for scenario in scenarios:
            (clean,) = _run(scenario, [None], Path(scratch))
            assert (clean / "result").exists(), (clean / "stderr").read_text()
            weights, called = json.loads((clean / "result").read_text())
            called = [x for x in called if not any(fnmatch(x, y) for y in _ENTRY_POINTS)]
            # A report runs inside one guard, which a few of its functions stand for.
            targets = sorted(x for x in set(called) - tried if options.only in x)
            targets = [x for at, x in enumerate(targets) if at % 20 == 0 or not _reports(x)]
            tried |= set(called)
            targets = random.Random(0).sample(targets, min(len(targets), options.some or 10**6))
            for target, folder in zip(targets, _run(scenario, targets, Path(scratch)), strict=True):
                if failure := _failure(folder, weights):
                    failures += 1
                    print(f"{target}: {failure}", flush=True)
            print(f"{scenario}: {len(targets)} functions tried", flush=True)
    return bool(failures)


def _reports(name: str) -> bool:
    return name.startswith(("analysis", "render"))


if __name__ == "__main__":
    sys.exit(main())
