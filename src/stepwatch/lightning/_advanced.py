"""Stands in for Lightning's AdvancedProfiler."""

import _thread
import cProfile
import functools
import io
import marshal
import pstats
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from stepwatch.instrument.torch import compiling
from stepwatch.lightning._base import Profiler, fingerprint, never_started
from stepwatch.record import faults
from stepwatch.record.lifecycle.environment import is_disabled
from stepwatch.record.native.uncompiled import uncompiled_wrapper
from stepwatch.record.spans.function_profiles import enable_on_this_thread
from stepwatch.system.locations import create

_UNSEEN = ("~", 0, "<time in no call that began in this action>")
# That row is left out below both of these, where it would show only cProfile's own overhead.
_NOTICEABLE_S = 0.001
_NOTICEABLE_SHARE = 0.05


class _ActionProfile(cProfile.Profile):
    """One action's cProfile.

    A pause closes the calls that are open, so what they do afterwards gets a row of its own.
    """

    running_s = 0.0

    def snapshot_stats(self) -> None:
        super().snapshot_stats()
        unseen_s = self.running_s - sum(each[2] for each in self.stats.values())
        if unseen_s > max(_NOTICEABLE_S, self.running_s * _NOTICEABLE_SHARE) or not self.stats:
            self.stats[_UNSEEN] = (1, 1, max(0, unseen_s), max(0, unseen_s), {})  # type: ignore[assignment]


class AdvancedProfiler(Profiler):
    """Runs cProfile in each action. A nested one has its own profile, and pauses its parent's."""

    def __init__(
        self,
        dirpath: str | Path | None = None,
        filename: str | None = None,
        line_count_restriction: float = 1.0,
        dump_stats: bool = False,
        *,
        output_filename: str | Path | None = None,
    ) -> None:
        super().__init__(dirpath, filename, output_filename=output_filename)
        self.line_count_restriction, self.dump_stats = line_count_restriction, dump_stats
        vars(self).update(_nothing_recorded())
        self._open: list[str]
        self._running: tuple[cProfile.Profile, float] | None
        self._thread: int
        self._was_skipped: bool

    @functools.cached_property
    def profiled_actions(self) -> dict[str, cProfile.Profile]:
        """Each action's profile. A copy starts with none, since they can't be pickled."""
        return defaultdict(_ActionProfile)

    @uncompiled_wrapper
    def start(self, action_name: str) -> None:
        if compiling.is_on():
            return
        if self._open and self._thread != _thread.get_ident():
            self._was_skipped = True
            self.profiled_actions.setdefault(action_name, _ActionProfile())
            return
        self._pause()
        self._thread = _thread.get_ident()
        if self._open[-1:] != [action_name]:
            self._open.append(action_name)
        self._resume()

    @uncompiled_wrapper
    def stop(self, action_name: str) -> None:
        if compiling.is_on():
            return
        if action_name not in self.profiled_actions:
            raise never_started(action_name)
        if self._thread == _thread.get_ident():
            self._pause()
            if action_name in self._open:
                del self._open[-1 - self._open[::-1].index(action_name)]
            self._resume()

    def summary(self) -> str:
        self._pause()
        tables, paths = {}, set[str]()
        for name, profile in list(self.profiled_actions.items()):
            profile.snapshot_stats()
            if not profile.stats:
                continue
            if self.dump_stats:
                self._dump(name, marshal.dumps(profile.stats), paths)
            stats = pstats.Stats(_Snapshot(profile), stream=(text := io.StringIO()))  # type: ignore[arg-type]
            stats.strip_dirs().sort_stats("cumulative").print_stats(self.line_count_restriction)
            tables[name] = text.getvalue()
        self._resume()
        note = (
            "\nSome calls were left out: another thread or profiler had Python's profiling hook.\n"
        )
        return self._stats_to_str(tables) + note * self._was_skipped

    def teardown(self, stage: str | None = None) -> None:
        super().teardown(stage)
        self._pause()
        self._open, self._was_skipped = [], False
        self.profiled_actions.clear()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | _nothing_recorded()
        state.pop("profiled_actions", None)
        return state

    def _pause(self) -> None:
        if self._running and self._thread == _thread.get_ident():
            (profile, since), self._running = self._running, None
            profile.disable()
            if isinstance(profile, _ActionProfile):
                profile.running_s += time.perf_counter() - since

    def _resume(self) -> None:
        if self._open and not self._running and self._thread == _thread.get_ident():
            profile = self.profiled_actions[self._open[-1]]
            if not is_disabled():
                self._running = profile, time.perf_counter()
                if not enable_on_this_thread(profile):
                    self._running, self._was_skipped = None, True

    def _dump(self, name: str, content: bytes, taken: set[str]) -> None:
        if not self.dirpath:
            faults.warn("dump_stats needs a dirpath, so no .prof file was saved.")
            return
        path = self._path(name, ".prof")
        if path in taken:  # two names can differ only in characters that a file's can't have
            path = self._path(f"{name}~{fingerprint(name)}", ".prof")
        taken.add(path)
        try:
            with create(path) as file:
                file.write(content)
        except Exception as error:  # each remote file system has errors of its own
            faults.warn(f"can't save .prof files in {self.dirpath} ({type(error).__name__}).")

    def _writes_files(self) -> bool:
        return self.dump_stats or super()._writes_files()


class _Snapshot:
    """A profile's figures, for pstats, whose `disable()` would end any profiler that is running."""

    def __init__(self, profile: cProfile.Profile) -> None:
        self.stats = profile.stats

    def create_stats(self) -> None:
        pass


def _nothing_recorded() -> dict[str, Any]:
    return {"_open": [], "_running": None, "_thread": 0, "_was_skipped": False}
