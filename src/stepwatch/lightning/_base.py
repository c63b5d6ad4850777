"""The base of all the profilers, which behaves as Lightning's."""

import contextlib
import hashlib
import os
import re
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from stepwatch.instrument.lightning.actions import decorated
from stepwatch.instrument.lightning.trainer import on_failure, package_of
from stepwatch.instrument.patches import Patches
from stepwatch.instrument.torch import compiling
from stepwatch.lightning import _packages
from stepwatch.record import faults
from stepwatch.record.lifecycle.environment import is_disabled
from stepwatch.record.native.uncompiled import uncompiled, uncompiled_wrapper
from stepwatch.store.records import storable
from stepwatch.system.locations import append, writable_folder

_Item = TypeVar("_Item")

_UNSAFE = re.compile(r'[\\/:*?"<>|\x00-\x1f_]+')
_MAX_NAME_BYTES = 255  # the most that common file systems allow
_TAIL_BYTES = 48  # kept from the end of a longer name, where a callback's hook is
_HASH_DIGITS = 8  # enough to tell one run's actions apart
_JOINT_BYTES = _HASH_DIGITS + 4  # the hash and its tildes, with room to spare


class Profiler(ABC):
    """The base of the profilers. Subclass it, with `start` and `stop`, for one of your own.

    With both `dirpath` and `filename`, the report is appended to a file. Otherwise it is logged.
    """

    output_fname: str | None = None
    _lightning_module: Any = None  # a weak proxy, which the Trainer sets
    _stage: str | None = None
    _local_rank: int | None = None
    _global_rank: int | None = None
    _package: str | None = None
    _patches: Patches | None = None

    def __init__(
        self,
        dirpath: str | Path | None = None,
        filename: str | None = None,
        *,
        output_filename: str | Path | None = None,
    ) -> None:
        self.dirpath, self.filename = dirpath, filename
        if output_filename is not None:
            deprecated("`output_filename` is deprecated. Give `dirpath` and `filename`.")
            self.output_fname = os.fspath(output_filename)
            folder, name = os.path.split(self.output_fname)
            self.dirpath, self.filename = folder or ".", os.path.splitext(name)[0]

    @abstractmethod
    def start(self, action_name: str) -> None:
        """Begin to record an action."""

    @abstractmethod
    def stop(self, action_name: str) -> None:
        """The action is over."""

    def summary(self) -> str:
        return ""

    @uncompiled_wrapper
    def profile(self, action_name: str) -> contextlib.AbstractContextManager[str]:
        """Record a block, or as a decorator a function. In compiled code it does nothing."""
        if compiling.is_on():
            return contextlib.nullcontext(action_name)
        return _Profiled(self, action_name)

    def profile_iterable(self, iterable: Iterable[_Item], action_name: str) -> Iterator[_Item]:
        """Record each `next()`, the one that finds the end included."""
        iterator = iter(iterable)
        while True:
            with self.profile(action_name):
                try:
                    item = next(iterator)
                except StopIteration:
                    return
            yield item

    def describe(self) -> None:
        """Write or log the summary, and tear down."""
        try:
            if not is_disabled() and (summary := self.summary()):
                self._write(summary)
        finally:
            self.teardown(stage=self._stage)

    def setup(self, stage: str, local_rank: int | None = None, log_dir: str | None = None) -> None:
        """Raises ValueError if files are to be written, and can't be."""
        self._stage = getattr(stage, "value", stage)
        self._local_rank, self._global_rank = local_rank, None
        self.dirpath = self.dirpath or log_dir
        if is_disabled():
            return
        if self.dirpath and self._writes_files():
            writable_folder(os.fspath(self.dirpath))
        self._undo_patches()
        self._patches = Patches()
        if trainer := self._running_trainer():
            self._package = package_of(trainer)
            self._global_rank = None if local_rank is None else trainer.global_rank
            with faults.contained("reporting after an exception"):
                on_failure(self._patches, trainer, self._on_failure)

    def teardown(self, stage: str | None = None) -> None:
        self._undo_patches()

    @property
    def local_rank(self) -> int:
        return self._local_rank or 0

    @property
    def _rank(self) -> int | None:
        """The rank in the names of its files: the global one, where a Trainer has told it."""
        return self._local_rank if self._global_rank is None else self._global_rank

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        """So that a check for PassThroughProfiler still holds for the Trainer's default."""
        name = f"{cls.__module__}.{cls.__name__}"
        is_theirs = any(
            ".profilers." in base.__module__ and name == f"stepwatch.lightning.{base.__name__}"
            for base in other.__mro__
        )
        return (is_theirs and cls is not Profiler) or NotImplemented

    def __getstate__(self) -> dict[str, Any]:
        # The proxy would take the whole model along.
        return vars(self) | {"_lightning_module": None, "_patches": None}

    # Profilers written for Lightning's base use the next two.

    def _prepare_filename(self, action_name: str | None = None, extension: str = ".txt") -> str:
        parts = (self._stage, self.filename or None, self._rank, action_name)
        return _file_name([str(each) for each in parts if each is not None], extension)

    def _stats_to_str(self, stats: dict[str, str]) -> str:
        rank = "" if self._rank is None else f" rank: {self._rank}"
        sections = [f"Profile stats for: {x}{rank}{os.linesep}{text}" for x, text in stats.items()]
        return os.linesep.join([self._title(), *sections])

    def _title(self) -> str:
        return (
            "Profiler Report" if self._stage is None else f"{self._stage.upper()} Profiler Report"
        )

    def _path(self, action_name: str | None = None, extension: str = ".txt") -> str:
        assert self.dirpath
        return os.path.join(self.dirpath, self._prepare_filename(action_name, extension))

    def _writes_files(self) -> bool:
        return bool(self.filename)

    def _write(self, summary: str) -> None:
        if self.dirpath and self.filename:
            path = self.output_fname or self._path()
            if self.output_fname and self._rank:
                path = f"-{self._rank}".join(os.path.splitext(path))
            try:
                append(path, summary)
            except Exception as error:  # each remote file system has errors of its own
                faults.warn(f"can't write {path} ({error}), so the report is logged.")
            else:
                return
        elif self.local_rank:
            return
        _packages.log_report(summary, self._package)

    def _running_trainer(self) -> Any:
        with contextlib.suppress(AttributeError, ReferenceError, RuntimeError):
            trainer = self._lightning_module.trainer
            return trainer if trainer.state.status == "running" else None
        return None

    def _on_failure(self, error: BaseException) -> None:
        with faults.contained("the profiler's report"):
            self.describe()

    def _undo_patches(self) -> None:
        patches, self._patches = self._patches, None
        if patches:
            patches.undo()


class PassThroughProfiler(Profiler):
    """Records nothing."""

    def start(self, action_name: str) -> None:
        pass

    def stop(self, action_name: str) -> None:
        pass


class Unrecorded:
    """What `profile()` gives for an action that is of no interest just now."""

    def __init__(self, profiler: Profiler, name: str) -> None:
        self._profiler, self._name = profiler, name

    def __enter__(self) -> str:
        return self._name

    def __exit__(self, *exception: object) -> None:
        pass

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return decorated(function, self._profiler.profile, self._name)


class _Profiled(Unrecorded):
    """What `profile()` gives for an action that is recorded: it calls `start` and `stop`."""

    @uncompiled
    def __enter__(self) -> str:
        self._profiler.start(self._name)
        return self._name

    @uncompiled
    def __exit__(self, *exception: object) -> None:
        self._profiler.stop(self._name)


def never_started(action_name: str) -> ValueError:
    return ValueError(
        f"Attempting to stop recording an action ({action_name}) which was never started."
    )


def deprecated(message: str) -> None:
    """Warn at the script's own line, where Python shows a DeprecationWarning by default."""
    frame, level = sys._getframe(), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("stepwatch."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DeprecationWarning, stacklevel=level)


_packages.pass_for_a_profiler(Profiler)


def _file_name(parts: list[str], ending: str) -> str:
    """The name that Lightning gives a file, with its middle hashed if it is too long."""
    name = _UNSAFE.sub("_", storable("-".join(parts))).strip() or "profile"
    room = _MAX_NAME_BYTES - len(ending)
    if len(whole := name.encode()) > room:
        head, tail = whole[: room - _JOINT_BYTES - _TAIL_BYTES], whole[-_TAIL_BYTES:]
        name = f"{head.decode(errors='ignore')}~{fingerprint(name)}~{tail.decode(errors='ignore')}"
    return name + ending


def fingerprint(name: str) -> str:
    return hashlib.sha256(storable(name).encode()).hexdigest()[:_HASH_DIGITS]
