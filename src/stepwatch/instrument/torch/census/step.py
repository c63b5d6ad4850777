"""Watches one step, and makes the records of a census from it."""

import contextlib
import math
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from stepwatch.instrument.generation import while_generating
from stepwatch.instrument.patches import AnyFunction
from stepwatch.instrument.torch.census import denormals
from stepwatch.instrument.torch.census.budget import Budget
from stepwatch.instrument.torch.census.calls import (
    BACKWARD_PASS,
    StepCalls,
    filled_memory,
    up_to_first_backward,
)
from stepwatch.instrument.torch.census.graph import Graph, Leaf
from stepwatch.instrument.torch.census.module_log import ModuleLog, own_parameters
from stepwatch.instrument.torch.census.operator_log import OperatorLog
from stepwatch.instrument.torch.census.processor import float32_rate
from stepwatch.instrument.torch.census.rows import RowTally
from stepwatch.instrument.torch.census.switches import DETERMINISTIC, read_switches
from stepwatch.instrument.torch.module_paths import named_modules
from stepwatch.instrument.torch.weights import parameters_of
from stepwatch.record import facts, faults
from stepwatch.record.native.core import core
from stepwatch.record.native.uncompiled import uncompiled_wrapper
from stepwatch.record.own_time import no_collection
from stepwatch.record.places import callers_place
from stepwatch.record.steps.batches import shape_of_tensor
from stepwatch.store.model_records import Census, Shape, SourceLine, Switches, Unoptimized
from stepwatch.store.records import storable
from stepwatch.system.attributes import stored

_NESTED = "it uses tensors that have no plain shape, such as nested ones"
_JAGGED = "_tensor_id_counter"
_MANY_GAPS = 4  # fewer are the ends of collectives that began before the step
_STILL_READ = 1.5  # times the budget, since most of the cost is spent by the end of the step
_FAR_LONGER = 8  # times the step before, which logging alone does not make a step


class CensusStep:
    """All that is switched on for the step of a census. Only its own thread may call it."""

    def __init__(self, optimizers: Callable[[], list[Any]], step_ns: int, nodes: int) -> None:
        self._torch, self._optimizers = sys.modules["torch"], optimizers
        unfused = [x for x in optimizers() if not stored(x).get("defaults", {}).get("fused")]
        self._budget = Budget(step_ns, nodes, len(parameters_of(unfused)))
        self._started_ns = core.now_ns()
        weights = parameters_of(optimizers())
        self._optimized = {id(each): math.prod(_shape(each)) for each in weights}
        self.types = types_of(weights)
        self._graph, self._log = Graph(set(self._optimized)), OperatorLog()
        self._switches: Switches | None = None
        self._checkpointed = 0
        self._checkpointed_at: SourceLine | None = None
        self.is_spoilt = False
        self.unoptimized: set[int] = set()  # the ids of such parameters, once it is written

    def start(self) -> None:
        patches = self._log.patches
        self._modules = ModuleLog(self._log.annotations)
        engine = self._torch.autograd.Variable._execution_engine
        if "run_backward" in stored(engine):
            patches.wrap(engine, "run_backward", self._wrap_backward)
        if checkpoint := sys.modules.get("torch.utils.checkpoint"):
            patches.before(checkpoint, "check_backward_validity", self._on_checkpoint)  # reentrant
            patches.before(checkpoint._CheckpointFrame, "__init__", self._on_checkpoint)
        while_generating.append(self._paused)
        patches.on_undo(lambda: while_generating.remove(self._paused))
        self._log.start()

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """Generating calls the model for each token, and is no part of a step's two passes."""
        listen = self._torch.autograd._enable_record_function  # for the calling thread
        try:
            listen(False)
            self._modules.is_paused = threading.current_thread() is threading.main_thread()
            yield
        finally:
            self._modules.is_paused = False
            listen(True)

    def close(self) -> None:
        self._log.stop()

    def refusal(self) -> str:
        """Why no step like the last can be logged within the budget, or nothing."""
        # The profiler would ask those for their sizes, which runs Python and raises.
        is_jagged = stored(sys.modules.get("torch.nested._internal.nested_tensor")).get(_JAGGED)
        if self._budget.allows_forward and not is_jagged:
            return ""
        self._write_switches()
        if is_jagged:
            return _NESTED
        return (
            f"a step calls about {round(self._budget.operators(), -3):,} operators, too many to "
            "log at little cost. So many are small, and most often come from a Python loop"
        )

    def has_grown_too_large(self) -> bool:
        with self._log.paused():
            is_too_large = self._log.operators > _STILL_READ * self._budget.most_operators
        if is_too_large:
            self._write_switches()
        return is_too_large

    @property
    def has_failed(self) -> bool:
        return self.is_spoilt or self._modules.is_describing

    @property
    def is_like_the_others(self) -> bool:
        return core.now_ns() - self._started_ns < _FAR_LONGER * self._budget.step_ns

    @property
    def allows_another(self) -> bool:
        return self._budget.allows_another(self._log.operators)

    def write(self, since_ns: int, is_first: bool, ends_in_backward: bool) -> None:
        """With `ends_in_backward`, the next step's forward pass has been logged too."""
        self.close()
        switches, threads = self._write_switches(), self._log.threads
        forward_thread = next(key for key, x in threads.items() if x[0].kind() == "mark")
        if ends_in_backward:
            threads[forward_thread] = up_to_first_backward(threads[forward_thread])
        calls = StepCalls(self._modules.calls)
        for thread in sorted(threads, key=lambda each: each != forward_thread):
            calls.read(threads[thread], self._log.moves[thread], forward_thread)
        filled = [
            filled_memory(x) for x in threads.values() if DETERMINISTIC in switches.debug_modes
        ]
        threads.clear()
        if calls.gaps >= _MANY_GAPS:
            facts.add(Census(since_ns, core.now_ns(), _NESTED))
            return
        tally = RowTally(calls, self._modules, self._graph.nodes, bool(self._checkpointed))
        rows = tally.rows(has_backward=self._budget.allows_both_passes)
        for scope in calls.scopes:  # they are in cycles with their parts
            scope.parts.clear()
        owners, parameters = self._parameters()
        # Those of a module that was made for one step alone are gone, and were never to be trained.
        leaves = self._graph.unoptimized(self._optimized)
        unoptimized = {key: leaf for key, leaf in leaves.items() if key in owners}
        self.unoptimized = set(unoptimized)
        counts = Counter(each.module for each in self._modules.calls)
        census = Census(
            since_ns,
            since_ns,
            modules=[
                replace(each, calls=counts[number], parameters=_own_elements(module()))
                for number, (each, module) in enumerate(
                    zip(self._modules.modules, self._modules.references, strict=True)
                )
            ],
            operators=tally.operators,
            loops=tally.loops,
            rows=rows,
            parameters=sum(math.prod(shape) for shape, _ in parameters),
            trainable_parameters=sum(math.prod(shape) for shape, trains in parameters if trains),
            parameter_shapes=sorted({shape for shape, _ in parameters}),
            unoptimized=_unoptimized(unoptimized, owners),
            checkpointed=self._checkpointed,
            checkpointed_at=self._checkpointed_at,
            is_backward_inferred=not self._budget.allows_both_passes,
            float32_flops_per_s=float32_rate() if self._has_narrow_products(tally) else None,
            graphs=max(calls.compiled.values()),
            filled_elements=sum(elements for elements, _ in filled),
            filled_ns=sum(total_ns for _, total_ns in filled),
        )
        if is_first:
            modules, suspects = self._modules.modules, self._modules.suspects
            denormals.note_in_modules({modules[number].path: x for number, x in suspects.items()})
            denormals.look_at_weights(self._optimizers())
        facts.add(replace(census, until_ns=core.now_ns()))

    def _has_narrow_products(self, tally: RowTally) -> bool:
        """On the host, which may have no instructions for them."""
        is_on_host = all(each.is_on_host or not each.input for each in self._modules.modules)
        is_narrow = any(x.inner and x.dtype.endswith("float16") for x in tally.operators)
        return is_narrow and is_on_host and not self._torch.cuda.is_initialized()

    def _write_switches(self) -> Switches:
        facts.add(switches := self._switches or read_switches())
        return switches

    def _parameters(self) -> tuple[dict[int, str], list[tuple[Shape, bool]]]:
        """The path of each one's module by its id, and each one's shape and whether it trains."""
        log, owners, tensors = self._modules, {}, {}
        roots = dict.fromkeys(each.module for each in log.calls if each.is_root)
        for root in roots:
            for path, module in named_modules(log.references[root](), log.modules[root].path):
                for each in own_parameters(module).values():
                    if id(each) not in tensors:
                        owners[id(each)], tensors[id(each)] = path, each
        held = set(tensors)
        for optimizer in self._optimizers():
            own = {id(each): each for each in parameters_of([optimizer])}
            # Not those of another model, nor copies of this one's.
            if not (held.isdisjoint(own) and self._graph.leaves.keys().isdisjoint(own) and held):
                tensors |= own
        with self._torch._C.DisableTorchFunction():
            trains = self._torch.Tensor.requires_grad.__get__
            return owners, [(_shape(each), trains(each)) for each in tensors.values()]

    @faults.guarded("the census of the model")
    def _on_checkpoint(self, *args: object, **kwargs: object) -> None:
        self._checkpointed += self._torch._C._current_graph_task_id() == -1
        self._checkpointed_at = self._checkpointed_at or callers_place()

    @faults.guarded("the census of the model")
    def _on_backward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """This is where a mode that is on for the passes alone shows."""
        self._switches = self._switches or read_switches()
        accumulates = bool(kwargs.get("accumulate_grad")) and not args[4]
        with no_collection():
            self._graph.read(args[0], accumulates)

    def _wrap_backward(self, original: AnyFunction) -> AnyFunction:
        annotations, graph_task = self._log.annotations, self._torch._C._current_graph_task_id
        listen = self._torch.autograd._enable_record_function
        is_logged = self._budget.allows_both_passes

        @uncompiled_wrapper
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if graph_task() != -1 or len(args) < 5:
                return original(*args, **kwargs)
            annotations.change(self, BACKWARD_PASS, True)
            try:
                self._on_backward(args, kwargs)
                if not is_logged:
                    listen(False)
                return original(*args, **kwargs)
            except BaseException as error:
                faults.hide_this_frame(error)
                raise
            finally:
                if not is_logged:
                    listen(True)
                annotations.change(self, "", False)

        return run_backward


def types_of(tensors: list[Any]) -> set[object]:
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        return set(map(torch.Tensor.dtype.__get__, tensors))


def _shape(tensor: Any) -> Shape:
    return tuple((shape_of_tensor(tensor) or ((0,),))[0])


def _own_elements(module: object) -> int:
    return sum(math.prod(_shape(each)) for each in own_parameters(module).values())


def _unoptimized(leaves: dict[int, Leaf], owners: dict[int, str]) -> Unoptimized | None:
    if not leaves:
        return None
    paths = [owners[key].split(".") for key in leaves]
    shared = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return Unoptimized(
        tensors=len(leaves),
        elements=sum(math.prod(each.shape) for each in leaves.values()),
        shapes=sorted({each.shape for each in leaves.values()}),
        owner=storable(".".join(names[0] for names in shared)),
        were_cleared=not any(each.had_gradient for each in leaves.values()),
    )
