"""Chooses the step of the census, and the later ones at which the weights are looked at again."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from stepwatch.capture.kineto import Kineto, before_any_profiler, has_optimizers, is_safe_to_switch
from stepwatch.instrument import versions
from stepwatch.instrument.torch import compile_events
from stepwatch.instrument.torch.weights import parameters_of
from stepwatch.record import facts, faults
from stepwatch.record.native.core import core
from stepwatch.record.own_time import stall
from stepwatch.record.steps.counting import Counts, counts
from stepwatch.store.model_records import Census, WeightsChanged

if TYPE_CHECKING:
    from stepwatch.instrument.torch.census.step import CensusStep

_PART = "the census of the model"
_FIRST_STEP = 3  # those before it fill caches and allocate the optimizer's state
_LONGEST_CYCLE = 8  # steps of accumulation, whose update is waited for
_ATTEMPTS = 3  # a step may turn out to compile, to fork, or to hold a long rollout
_WATCHED_CLOSELY = 64  # steps. After those, a loop that does not train is asked ever more rarely
_LATER = 2  # times as many steps go by until the next look at the weights


class _Edge(NamedTuple):
    """The running totals at the start of a step."""

    counts: Counts
    time_ns: int
    compiles: int
    nodes: int  # of autograd's graphs

    @classmethod
    def now(cls) -> _Edge:
        nodes = getattr(sys.modules["torch"]._C._autograd, "_get_sequence_nr", int)()
        return cls(counts(), core.now_ns(), compile_events.count(), nodes)


class CensusSchedule:
    """Takes a census in the first steady step of the main thread that no profiler wants.

    A small model gets a second, since one pause of the thread would pass for a slow operator.
    """

    def __init__(self, kineto: Kineto, optimizers: Callable[[], list[Any]]) -> None:
        self._kineto, self._optimizers = kineto, optimizers
        self._origin = counts()
        self._before = _Edge(self._origin, core.now_ns(), 0, 0)
        self._open: CensusStep | None = None
        self._due: int | None = 1
        self._step = self._attempts = self._taken = self._since_ns = 0
        self._updated_at = self._cycle = self._usual_ns = 0
        self._is_done = self._is_busy = self._has_edges_in_backward = False
        self._has_noted_no_backward = False
        self._unoptimized: set[int] = set()
        self._types: set[object] = set()  # of the optimizers' weights, as of the census
        self._changed = False, False

    @property
    def steps_to_alarm(self) -> int | None:
        return self._due and max(1, self._due - counts().steps_since(self._origin))

    def on_edge(self) -> None:
        step = counts().steps_since(self._origin)
        if self._due is None or self._is_busy or self._step <= step < self._due:
            return
        passed, self._step = step - self._step, step
        if not _is_main_thread():
            self._due = step + 1 if self._open else 2 * step + 1
            return
        with self._at_work():
            edge = _Edge.now()
            self._due = self._advance(step, edge, max(1, passed))
            self._before = edge._replace(time_ns=core.now_ns())

    def on_overdue(self) -> None:
        """The core calls this between any two instructions, ours included."""
        if self._open and not self._is_busy and _is_main_thread() and is_safe_to_switch():
            with self._at_work(), stall():
                if self._open.has_grown_too_large():
                    self.drop("a step calls too many operators to log")

    def drop(self, failure: str = "") -> None:
        """End the census with no result. A later step may have another try."""
        if self._open and _is_main_thread():
            step, self._open = self._open, None
            self._is_done = bool(self._taken or (failure and step.is_like_the_others))
            self._stop_listening()
            with faults.contained(_PART):
                step.close()
            facts.add(Census(self._since_ns, core.now_ns(), failure))

    def finish(self) -> None:
        """Recording ends, perhaps with the step of the census."""
        with faults.contained(_PART):
            # A cast since the last look is most often for an export, and left most steps as seen.
            self._note_changes(with_casts=False)
        if self._open and not self._is_busy and _is_main_thread() and is_safe_to_switch():
            with self._at_work(), stall():
                self._finish(self._open, counts().backwards > self._before.counts.backwards)

    def close(self) -> None:
        self.drop()
        self._due = None

    def _advance(self, step: int, edge: _Edge, passed: int) -> int | None:
        """Return the next step at whose start there is something to do."""
        if not is_safe_to_switch():
            return step + 1 if self._open or step < _WATCHED_CLOSELY else 2 * step
        if self._open:
            with stall():
                self._finish(self._open, edge.counts.backwards > self._before.counts.backwards)
        elif self._is_done and self._kineto.is_free:
            self._look_again()
        self._is_done |= self._attempts >= _ATTEMPTS
        if self._is_done:
            return _LATER * step
        if not self._is_steady(step, edge):
            self._note_a_loop_without_backward(edge)
            return step + 1 if step < _WATCHED_CLOSELY else step + step // 4
        if not (self._kineto.is_shared and versions.may_rely_on_torch("No census is taken.")):
            return None
        self._attempts, self._since_ns = self._attempts + 1, core.now_ns()
        self._usual_ns = self._usual_ns or (edge.time_ns - self._before.time_ns) // passed
        with stall():
            self._begin((edge.nodes - self._before.nodes) // passed)
        return step + 1 if self._open else _LATER * step

    def _look_again(self) -> None:
        from stepwatch.instrument.torch.census import denormals  # not at start-up

        denormals.look_at_weights(self._optimizers())
        self._note_changes(with_casts=True)

    def _note_changes(self, *, with_casts: bool) -> None:
        if not self._taken:
            return
        from stepwatch.instrument.torch.census import step  # not at start-up

        weights = parameters_of(self._optimizers())
        were_adopted, were_cast = self._changed
        were_adopted |= not self._unoptimized.isdisjoint(map(id, weights))
        were_cast |= bool(with_casts and weights and self._types - step.types_of(weights))
        if (were_adopted, were_cast) != self._changed:
            self._changed = were_adopted, were_cast
            facts.add(WeightsChanged(core.now_ns(), *self._changed))

    def _is_steady(self, step: int, edge: _Edge) -> bool:
        """Whether the last step trained and compiled nothing, and the next is likely to update."""
        now, before = edge.counts, self._before.counts
        if now.updates > before.updates:
            self._cycle, self._updated_at = step - self._updated_at, step
        # With no fetch, a step of accumulation is only known to have ended at the next one's
        # backward pass. The step after an update is then the one whose start is seen.
        if _is_starting_a_backward_pass():
            self._has_edges_in_backward = True
            return False
        will_update = step + 1 - self._updated_at == self._cycle or self._has_edges_in_backward
        is_waited_for = step < 2 * _LONGEST_CYCLE if self._cycle else step <= _LONGEST_CYCLE
        return (
            step >= _FIRST_STEP
            and now.backwards > before.backwards
            and edge.compiles == self._before.compiles
            and (will_update or not (is_waited_for and has_optimizers()))
            and self._kineto.is_free
        )

    def _note_a_loop_without_backward(self, edge: _Edge) -> None:
        """As with torch.func. A later loop that calls it may still have the census."""
        updates = edge.counts.updates - self._origin.updates
        has_none = edge.counts.backwards == self._origin.backwards
        if has_none and updates >= _FIRST_STEP and not self._has_noted_no_backward:
            self._has_noted_no_backward = True
            facts.add(Census(edge.time_ns, edge.time_ns, "the loop calls no backward()"))

    def _begin(self, nodes: int) -> None:
        from stepwatch.instrument.torch.census.step import CensusStep  # not at start-up

        step = CensusStep(self._optimizers, self._usual_ns, nodes)
        if failure := step.refusal():
            self._is_done = True
            facts.add(Census(self._since_ns, core.now_ns(), failure))
            return
        self._open = step
        before_any_profiler.append(self.drop)
        compile_events.listeners.append(self._on_compile)
        step.start()

    def _finish(self, step: CensusStep, has_trained: bool) -> None:
        if not has_trained or step.has_failed:
            self.drop()
        elif step.has_grown_too_large():
            self.drop("a step calls too many operators to log")
        else:
            self._stop_listening()
            self._taken += 1
            self._is_done = self._taken > 1 or not step.allows_another
            step.write(self._since_ns, self._taken == 1, _is_starting_a_backward_pass())
            self._open, self._unoptimized, self._types = None, step.unoptimized, step.types

    def _on_compile(self) -> None:
        if self._open and _is_main_thread() and is_safe_to_switch():
            self.drop()
        elif self._open:
            self._open.is_spoilt = True

    def _stop_listening(self) -> None:
        before_any_profiler[:] = [each for each in before_any_profiler if each != self.drop]
        compile_events.listeners[:] = [x for x in compile_events.listeners if x != self._on_compile]

    @contextlib.contextmanager
    def _at_work(self) -> Iterator[None]:
        """Whatever goes wrong, nothing stays switched on."""
        self._is_busy = True
        try:
            yield
        except (RecursionError, OSError) as error:  # as with no descriptor free for our imports
            self.close()
            faults.pass_on_if_the_scripts(error)
        except BaseException as error:
            self.close()
            if not isinstance(error, Exception):
                raise
            faults.report(_PART, error)
        finally:
            self._is_busy = False


def _is_starting_a_backward_pass() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_engine_run_backward":
        frame = frame.f_back
    return frame is not None


def _is_main_thread() -> bool:
    """Only that can be interrupted in a step that grows too large, and it outlives the census."""
    return threading.current_thread() is threading.main_thread()
