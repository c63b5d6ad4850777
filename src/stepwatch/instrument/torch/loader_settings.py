"""Notes the settings that advice must fit: those of loaders and their workers, and optimizers."""

import functools
import math
import sys
from collections import Counter
from collections.abc import Callable
from types import ModuleType
from typing import Any

from stepwatch.instrument.patches import AnyFunction, Patches
from stepwatch.instrument.torch.batch_contents import note_first_batch
from stepwatch.record import facts, faults
from stepwatch.record.loader_worker import WorkerMeter
from stepwatch.record.native.core import core
from stepwatch.record.native.uncompiled import uncompiled_wrapper
from stepwatch.record.steps.batches import shape_of_tensor
from stepwatch.store.records import LoaderPass, LoaderSettings, OptimizerSettings, storable
from stepwatch.system.attributes import stored

_OnWorkerStart = Callable[[int, int, bool], WorkerMeter]

_MAX_ALIKE = 8  # a loop may open a loader, or build an optimizer, in every step
_MAX_KINDS = 256  # so that memory stays flat if a loop varies its settings in every step

fork_listeners: list[Callable[[object], None]] = []  # given an iterator that has forked workers


class _Repeats:
    """Lets the first few of each kind of settings through, so that a run stays small."""

    def __init__(self) -> None:
        self._counts: Counter[object] = Counter()

    def is_new(self, settings: object) -> bool:
        if settings not in self._counts and len(self._counts) >= _MAX_KINDS:
            return False
        self._counts[settings] += 1
        return self._counts[settings] <= _MAX_ALIKE


class _Passes:
    """A forked worker inherits this, and so knows if its type of dataset has had workers before."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self.is_first = True

    @faults.guarded("reading a loader's settings")
    def begin(self, loader: object) -> None:
        given = stored(loader)
        if given.get("num_workers"):
            name = type(given.get("dataset")).__name__
            self.is_first = name not in self._seen and len(self._seen) < _MAX_KINDS
            if self.is_first:
                self._seen.add(name)


def install(patches: Patches, on_worker_start: _OnWorkerStart) -> None:
    passes = _Passes()

    def loader_settings(patches: Patches, torch: ModuleType) -> None:
        _loader_settings(patches, torch, passes)

    def loader_workers(patches: Patches, torch: ModuleType) -> None:
        _loader_workers(patches, torch, passes, on_worker_start)

    patches.after_import("torch", loader_settings)
    patches.after_import("torch", _optimizer_settings)
    patches.after_import("torch", loader_workers)


def _loader_settings(patches: Patches, torch: ModuleType, passes: _Passes) -> None:
    repeats, is_compiling = _Repeats(), torch.compiler.is_dynamo_compiling

    @faults.guarded("reading a loader's settings")
    def note(loader: object, iterator: object, time_ns: int, is_reused: bool) -> None:
        given = stored(loader)
        # Asking for an iterator's `__dict__` slows its attributes, which a fast loop would feel.
        has_new_workers = given.get("num_workers") and not is_reused
        workers = stored(iterator).get("_workers", []) if has_new_workers else []
        settings = LoaderSettings(
            dataset=storable(type(given.get("dataset")).__name__),
            is_iterable=given.get("_dataset_kind") == 1,
            workers=int(given.get("num_workers") or 0),
            prefetch_factor=int(given.get("prefetch_factor") or 0),
            pin_memory=bool(given.get("pin_memory")),
            is_persistent=bool(given.get("persistent_workers")),
        )
        if repeats.is_new(settings) or workers:
            pids = [worker.pid for worker in workers]
            facts.add(LoaderPass(time_ns, settings, pids, torch.get_num_threads()))
            note_first_batch(iterator, time_ns)
        if workers and getattr(stored(workers[0]).get("_popen"), "method", None) == "fork":
            for listener in fork_listeners:
                listener(iterator)

    def wrap_iter(original: AnyFunction) -> AnyFunction:
        @functools.wraps(original)
        @uncompiled_wrapper
        def __iter__(loader: Any) -> Any:
            if is_compiling():
                return original(loader)
            time_ns, is_reused = core.now_ns(), stored(loader).get("_iterator") is not None
            passes.begin(loader)
            iterator = original(loader)
            note(loader, iterator, time_ns, is_reused)
            return iterator

        return __iter__

    patches.wrap(torch.utils.data.DataLoader, "__iter__", wrap_iter)


def _optimizer_settings(patches: Patches, torch: ModuleType) -> None:
    repeats, is_compiling = _Repeats(), torch.compiler.is_dynamo_compiling

    @faults.guarded("reading an optimizer's settings")
    def note(optimizer: Any) -> None:
        groups, defaults = (stored(optimizer).get(x, ()) for x in ("param_groups", "defaults"))
        tensors = [each for group in groups for each in group["params"]]
        arrays = [shape_of_tensor(each) or ((0,), False) for each in tensors]
        sizes = [math.prod(shape) for shape, _ in arrays]
        settings = OptimizerSettings(
            name=storable(type(optimizer).__name__),
            tensors=len(sizes),
            elements=sum(sizes),
            largest=max(sizes, default=0),
            groups=len(groups),
            on_device=any(on_device for _, on_device in arrays),
            options={
                name: None if defaults[name] is None else bool(defaults[name])
                for name in ("fused", "foreach")
                if name in defaults
            },
            torch_threads=torch.get_num_threads(),
        )
        if repeats.is_new((settings.name, settings.elements)):
            facts.add(settings)

    def wrap_setup(original: AnyFunction) -> AnyFunction:
        @functools.wraps(original)
        @uncompiled_wrapper
        def __init__(optimizer: object, /, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            if not is_compiling():
                note(optimizer)

        return __init__

    patches.wrap(torch.optim.Optimizer, "__init__", wrap_setup)


def _loader_workers(
    patches: Patches, torch: ModuleType, passes: _Passes, on_start: _OnWorkerStart
) -> None:
    fetching = sys.modules["torch.utils.data._utils.fetch"]

    meters: list[WorkerMeter] = []

    def wrap_fetch(original: AnyFunction) -> AnyFunction:
        @functools.wraps(original)
        def fetch(*args: Any) -> Any:
            try:
                with meters[-1]:
                    return original(*args)
            except BaseException as error:  # whose traceback torch puts into its message
                faults.hide_this_frame(error)
                raise

        return fetch

    # Made here, once, and put in place only in a worker.
    kinds = fetching._MapDatasetFetcher, fetching._IterableDatasetFetcher
    timed = {kind: (kind.fetch, wrap_fetch(kind.fetch)) for kind in kinds}

    @faults.guarded("sampling a loader's worker")
    def start(args: tuple[Any, ...], names: tuple[str, ...]) -> None:
        worker_id, count = args[names.index("worker_id")], args[names.index("num_workers")]
        meters.append(on_start(worker_id, count, passes.is_first))
        for kind, (original, wrapper) in timed.items():
            kind.fetch = wrapper if kind.fetch is original else wrap_fetch(kind.fetch)

    def wrap_loop(original: AnyFunction) -> AnyFunction:
        names = original.__code__.co_varnames

        @functools.wraps(original)
        def _worker_loop(*args: Any, **kwargs: Any) -> Any:
            start(args, names)
            return original(*args, **kwargs)

        return _worker_loop

    patches.wrap(sys.modules["torch.utils.data._utils.worker"], "_worker_loop", wrap_loop)
