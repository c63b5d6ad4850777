"""Has our windows make way when the script starts a torch profiler of its own."""

import functools
from types import ModuleType
from typing import Any

from stepwatch.capture.kineto import Kineto
from stepwatch.instrument import versions
from stepwatch.instrument.patches import AnyFunction, Patches
from stepwatch.record.native.uncompiled import uncompiled


def share_kineto(kineto: Kineto, patches: Patches, torch: ModuleType) -> None:
    """Patch the calls that start and stop any torch profiler, so that `kineto` hears of them."""
    if not versions.may_hook("torch"):
        return
    module = torch.autograd.profiler
    prepare, enable = module._prepare_profiler, module._enable_profiler

    def prepare_over_another(*args: Any, **kwargs: Any) -> Any:
        try:
            return prepare(*args, **kwargs)
        except RuntimeError as error:
            if "Can't disable Kineto" not in str(error):
                raise
        # Older versions cancel the other session by stopping this thread's, so give them one.
        enable(*args[:2])
        return prepare(*args, **kwargs)

    def wrap_start(original: AnyFunction) -> AnyFunction:
        @uncompiled
        def start(*args: Any, **kwargs: Any) -> Any:
            with kineto.lock:
                was_in_the_way = not kineto.is_own_call and kineto.make_way()
                if original is prepare and (was_in_the_way or kineto.is_own_call):
                    return prepare_over_another(*args, **kwargs)
                if was_in_the_way:
                    module._run_on_profiler_start()  # which our stop has undone
                    if args[1]:  # it was prepared before our window, which cancelled that
                        prepare_over_another(*args[:2])
                return original(*args, **kwargs)

        return functools.update_wrapper(start, original)

    def wrap_stop(original: AnyFunction) -> AnyFunction:
        @uncompiled
        def stop(*args: Any, **kwargs: Any) -> Any:
            with kineto.lock:
                try:
                    return original(*args, **kwargs)
                finally:
                    kineto.on_scripts_stop()

        return functools.update_wrapper(stop, original)

    patches.wrap(module, "_prepare_profiler", wrap_start)
    patches.wrap(module, "_enable_profiler", wrap_start)
    patches.wrap(module, "_disable_profiler", wrap_stop)
    kineto.is_shared = True
