"""Tells the model's own computation from the other code in a loop, and groups that by its site.

The *spine* is the user's functions that lead to the model, the backward pass or the optimizer. A
*site* is a function that the spine calls, or else one of the spine's own.
"""

from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from itertools import pairwise
from typing import TypeVar

import numpy as np

from stepwatch.analysis.run.loop import Loop, Mask
from stepwatch.analysis.run.plain_code import LOGGING, is_logging, plain_code, tensor_work
from stepwatch.analysis.run.roles.statements import above_training
from stepwatch.analysis.run.samples import Samples
from stepwatch.analysis.stacks import Frame, Stack
from stepwatch.store.records import Function
from stepwatch.store.rows import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER
from stepwatch.store.samples import Trait

# Part of every update, though they run outside the optimizer's step.
_UPDATE_WORK = ("optim/optimizer.py", "optim/lr_scheduler.py", "clip_grad.py", "grad_scaler.py")
_STEP_METHODS = (
    *("training_step", "validation_step", "test_step", "predict_step"),
    *("compute_loss", "prediction_step"),
)

_MAX_SITES = 8  # places in the code to look at, the largest first. The rest are too small
_MOSTLY_HOST = 0.6  # of a helper's time, from which its tensor operations count as host code too
# A stack is read while it changes, so that now and then its outer lines are later than the rest.
# This is more than the share of stacks that are torn so.
_TORN = 0.02
_STRAY = 0.25  # of a line's samples, under which they may all be torn ones from the line before

_Key = TypeVar("_Key", bound=Hashable)
_MOST_TORN = 0.25  # of the commonest line's samples, so that a few count if there are no more
# A backward pass takes at least about this share of the model's forward time.
_BACKWARD_OF_MODEL = 0.9
_BACKWARD_OF_LOSS = 0.5  # and at least this share of a loss function's time on top of that
_READS_VALUES = 0.1  # of a helper's time in `.item()` and the like, which a loss has no need of


class Activity:
    """Masks over a loop's samples, by what the code was doing.

    `model` is the model's own computation, `feeding` makes batches without a DataLoader, and `host`
    is the rest of the Python code, such as metrics and logging.
    """

    def __init__(self, samples: Samples, loop: Loop) -> None:
        self._samples = samples
        self._training = samples.in_phases(BACKWARD, OPTIMIZER)
        modelling = samples.in_phases(FORWARD) & samples.where(_is_in_a_model)
        self._model_calls = self._call_lines(modelling, lambda stack: stack.outside_model)
        self._training_calls = self._call_lines(self._training, above_training)
        fetch_calls = self._call_lines(samples.in_phases(DATA), _above_loader)
        self.spine = {
            *(function for function, _ in self._training_calls | fetch_calls),
            *self._outermost(),
            *(function for stack in samples.stacks for function in _trainers_spine(stack)),
        }
        self.model_callers = {function for function, _ in self._model_calls}
        self._step_calls = self._training_calls | fetch_calls | self._model_calls

        self._has_updates = bool(loop.updates)
        self.plain = plain_code(samples)
        before, after = self._around_the_model(loop)
        self.between_steps: Mask = samples.in_phases(OTHER) | after
        after &= ~samples.where(lambda stack: stack.in_model)
        outside = ~samples.where(self._is_part_of_step)
        # With no optimizer to see, what follows the backward pass is an update written by hand.
        between = (samples.in_phases(OTHER) | after) & outside & self._has_updates
        in_gaps = samples.in_phases(FORWARD, OTHER)
        self.host: Mask = (self.plain & in_gaps) | between
        self.host |= self._rest_of_host_sites(in_gaps)
        self.host |= self._helpers_with_no_gradient(modelling)
        self.host |= self.plain & samples.in_phases(BACKWARD) & samples.where(self.is_in_helper)

        self.host &= ~samples.where(lambda stack: stack.is_trainers_own)

        in_generator = samples.where(self._is_in_generator) & in_gaps
        self.feeding: Mask = in_generator | (before & outside)
        self.host &= ~self.feeding

    @cached_property
    def tensor_work(self) -> Mask:
        return tensor_work(self._samples, self.plain)

    @cached_property
    def model(self) -> Mask:
        """The samples that were seen to be the model's own computation.

        Not all the rest are host code.
        """
        samples = self._samples
        in_a_module = samples.where(_is_in_a_model)
        expected = in_a_module | samples.where(self._is_part_of_step)
        expected |= samples.where(_is_in_a_functional)
        if not samples.seconds(in_a_module):  # so the model is bare tensor operations
            expected |= samples.in_phases(FORWARD)
        if not self._has_updates:
            expected |= self.between_steps
        in_gaps = samples.in_phases(FORWARD, OTHER) & expected & self.tensor_work
        training = self._training & ~(self.plain & samples.where(self.is_in_helper))
        return (in_gaps | training) & ~self.host & ~self.feeding

    def site(self, stack: Stack) -> Function | None:
        own = stack.own
        inside = [frame for frame in own if frame.function not in self.spine]
        return inside[0].function if inside else own[-1].function if own else None

    def largest_sites(self, samples: Samples, mask: Mask) -> list[Function]:
        return list(samples.seconds_by(self.site, mask))[:_MAX_SITES]

    def at_site(self, site: Function) -> Mask:
        return self._samples.where(lambda stack: self.site(stack) == site)

    def is_in_helper(self, stack: Stack) -> bool:
        return bool(stack.own) and stack.own[-1].function not in self.spine

    def _call_lines(self, mask: Mask, cut: Callable[[Stack], Stack]) -> set[tuple[Function, int]]:
        def lines(stack: Stack) -> list[tuple[Function, int]]:
            return [(frame.function, frame.line) for frame in stack.own]

        callers = self._beyond_doubt(mask, lambda stack: _functions(cut(stack)), _functions)
        found = self._beyond_doubt(mask, lambda stack: lines(cut(stack)), lines)
        return {(function, line) for function, line in found if function in callers}

    def _outermost(self) -> set[Function]:
        every = np.ones(len(self._samples), bool)
        return self._beyond_doubt(every, lambda stack: _functions(stack)[:1], _functions)

    def _beyond_doubt(
        self,
        mask: Mask,
        shown: Callable[[Stack], Iterable[_Key]],
        present: Callable[[Stack], Iterable[_Key]],
    ) -> set[_Key]:
        """The keys that these samples show, less those that only torn stacks would explain."""
        counts = self._samples.count_by(shown, mask)
        in_all = self._samples.count_by(present, np.ones(len(mask), bool))
        most = max(counts.values(), default=0)
        torn = min(1 + _TORN * most, _MOST_TORN * most)
        return {x for x, count in counts.items() if count > torn or count >= _STRAY * in_all[x]}

    def _is_part_of_step(self, stack: Stack) -> bool:
        """Whether a stack is in the update, or on a line that calls the model or `backward()`.

        Tensors are freed on those lines, outside any call.
        """
        if any(frame.is_torch(file) for frame in stack.below_own for file in _UPDATE_WORK):
            return True
        last = stack.own[-1] if stack.own else None
        only_torch = all(frame.function.package == "torch" for frame in stack.below_own[:1])
        return bool(last and only_torch and (last.function, last.line) in self._step_calls)

    def _is_in_generator(self, stack: Stack) -> bool:
        """Whether a stack is in a generator that the spine loops over.

        A context manager's generator is called through contextlib, and does not count.
        """
        frames = stack.outside_model.frames
        return any(
            called.function.traits & Trait.GENERATOR
            and called.function not in self.spine
            and (called.is_own or called.function.package not in (*LOGGING, "torch"))
            and (self._may_be_spine(caller) or caller.function.package == "tqdm")
            for caller, called in pairwise(frames)
        )

    def _may_be_spine(self, frame: Frame) -> bool:
        """Whether a frame is the spine's, or could be where no sample has shown the spine."""
        return frame.function in self.spine or (frame.is_own and not self._training_calls)

    def _rest_of_host_sites(self, in_gaps: Mask) -> Mask:
        """All samples of the helpers that are mostly host code, tensor operations included."""
        samples = self._samples
        helping = in_gaps & samples.where(lambda x: self.is_in_helper(x) and not x.in_model)
        totals = samples.seconds_by(self.site, helping)
        host_s = samples.seconds_by(self.site, helping & self.host)
        sites = {site for site, seconds in host_s.items() if seconds >= _MOSTLY_HOST * totals[site]}
        return helping & samples.where(lambda stack: self.site(stack) in sites)

    def _helpers_with_no_gradient(self, modelling: Mask) -> Mask:
        """The samples of tensor code beside the model, such as a metric.

        A loss function is told from those by the time that it adds to the backward pass.
        """
        samples = self._samples
        helping = samples.in_phases(FORWARD) & samples.where(self.is_in_helper) & ~modelling
        model_s = samples.seconds(modelling)
        backward_s = samples.seconds(samples.in_phases(BACKWARD))
        reading_s = samples.seconds_by(self.site, helping & samples.where(_reads_a_value))
        sites = {
            site
            for site, seconds in samples.seconds_by(self.site, helping).items()
            if model_s and seconds > model_s / 2 and site not in self.model_callers
            if backward_s < _BACKWARD_OF_MODEL * model_s + _BACKWARD_OF_LOSS * seconds
            or reading_s.get(site, 0) > _READS_VALUES * seconds
        }
        return helping & samples.where(lambda stack: self.site(stack) in sites)

    def _around_the_model(self, loop: Loop) -> tuple[Mask, Mask]:
        """The samples on lines before the model's call, and those on lines after the update.

        With no fetch, all between two steps is `forward`, and only the order of lines says what it
        is.
        """
        samples = self._samples
        forward = samples.in_phases(FORWARD)
        if loop.has_fetches:
            return forward & False, forward & False
        first = _extreme_lines(self._model_calls, min)
        last = _extreme_lines(self._training_calls, max)

        def side(stack: Stack) -> int:
            for frame in stack.own:
                if frame.line > last.get(frame.function, frame.line):
                    return 1
                if frame.line < first.get(frame.function, frame.line):
                    return -1
            return 0

        # What a module does makes no batch, be it only to switch modes.
        in_a_module = samples.where(
            lambda x: x.in_model or any(y.is_torch("nn/modules/module.py") for y in x.frames)
        )
        return (
            forward & samples.where(lambda stack: side(stack) < 0) & ~in_a_module,
            forward & samples.where(lambda stack: side(stack) > 0),
        )


def _functions(stack: Stack) -> list[Function]:
    return [frame.function for frame in stack.own]


def _extreme_lines(
    calls: set[tuple[Function, int]], choose: Callable[[int, int], int]
) -> dict[Function, int]:
    lines: dict[Function, int] = {}
    for function, line in calls:
        lines[function] = choose(lines.get(function, line), line)
    return lines


def _trainers_spine(stack: Stack) -> list[Function]:
    """The user's functions that lead to a trainer, and the step methods that it calls."""
    if stack.under_trainer is stack:
        return []
    above = Stack(stack.frames[: -len(stack.under_trainer.frames)]).own
    steps = [x for x in stack.under_trainer.own if x.function.name in _STEP_METHODS]
    return [frame.function for frame in (*above, *steps)]


def _above_loader(stack: Stack) -> Stack:
    """The stack down to a DataLoader, or to a generator of the user's, which is no spine."""
    for at, frame in enumerate(stack.frames):
        if frame.is_dataloader or (frame.function.traits & Trait.GENERATOR and frame.counts_as_own):
            return Stack(stack.frames[:at])
    return Stack(())


def _is_in_a_model(stack: Stack) -> bool:
    return stack.in_model and not is_logging(stack)


def _is_in_a_functional(stack: Stack) -> bool:
    """Whether a stack is in `torch.nn.functional`, as most losses are."""
    return any(frame.is_torch("nn/functional.py") for frame in stack.below_own)


def _reads_a_value(stack: Stack) -> bool:
    return stack.callee.endswith((".item", ".tolist", ".numpy"))
