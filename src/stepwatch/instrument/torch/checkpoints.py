"""Logs checkpoints, and which of the user's lines saves them."""

import functools
import sys
from types import FrameType, ModuleType
from typing import Any

from stepwatch.instrument.patches import AnyFunction, Patches
from stepwatch.record import facts, faults
from stepwatch.record.native.core import core
from stepwatch.record.native.events import Event
from stepwatch.record.native.uncompiled import uncompiled_wrapper
from stepwatch.record.sampling.code_facts import describe_function, package_of_file
from stepwatch.store.records import Saver

# Public savers, and what they call, which catches the copies that we can't replace.
_SAVERS = {
    # TorchScript knows torch.save by identity, and would try to compile a wrapper.
    "torch.serialization": (
        (),
        ("_open_zipfile_writer", "_save", "_legacy_save", "_open_zipfile_writer_file.__exit__"),
    ),
    "safetensors.torch": (("save", "save_model", "save_file"), ("serialize_file",)),
    "torch.distributed.checkpoint.state_dict_saver": (
        ("save", "async_save"),
        ("_save_state_dict",),
    ),
}
_MAX_CALLERS = 32  # places that are noted, so that generated code can't fill the run folder


def install(patches: Patches) -> None:
    callers: set[tuple[str, int]] = set()

    def wrap(original: AnyFunction) -> AnyFunction:
        @uncompiled_wrapper
        def save(*args: Any, **kwargs: Any) -> Any:  # behind the probe, where Dynamo doesn't look
            if core.is_awake():
                _note_caller(callers)
            return original(*args, **kwargs)

        logged = core.Probe(save, Event.CHECKPOINT)

        @functools.wraps(original)
        @uncompiled_wrapper
        def call(*args: Any, **kwargs: Any) -> Any:
            return logged(*args, **kwargs)

        return call

    def saving(patches: Patches, module: ModuleType) -> None:
        public, inner = _SAVERS[module.__name__]
        for name in public:
            patches.wrap_everywhere(module, name, wrap)
        for path in inner:
            kind, _, name = path.rpartition(".")
            if hasattr(owner := vars(module).get(kind) if kind else module, name):
                patches.wrap(owner, name, wrap)

    for name in _SAVERS:
        patches.after_import(name, saving)


@faults.guarded("finding who saves checkpoints")
def _note_caller(seen: set[tuple[str, int]]) -> None:
    """Note the user's line that saves. The save may be too brief for a sample to show it."""
    frame: FrameType | None = sys._getframe(1)
    while frame and package_of_file(frame.f_code.co_filename, frame.f_globals):
        frame = frame.f_back
    if frame and len(seen) < _MAX_CALLERS:
        place = frame.f_code.co_filename, frame.f_lineno or 0
        if place not in seen:
            seen.add(place)
            facts.add(Saver(describe_function(frame.f_code, frame.f_globals), place[1]))
