"""The stack sampler and the function profiles, switched on as the recordings' settings ask."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from stepwatch.record import faults
from stepwatch.record.recording import Recording
from stepwatch.record.sampling.sampler import StackSampler
from stepwatch.record.sampling.samples import Sample
from stepwatch.record.spans.profile_files import CallCounts
from stepwatch.record.spans.span import profile_functions
from stepwatch.record.steps.counting import counts

if TYPE_CHECKING:
    from stepwatch.record.spans.function_profiles import FunctionProfiles


class PythonProfilers:
    """The two profilers of Python code, the stack sampler and cProfile, for all recordings."""

    def __init__(self, add_note: Callable[[str], None]) -> None:
        self._add_note = add_note
        self._sampler: StackSampler | None = None
        self._functions: FunctionProfiles | None = None

    @property
    def has_functions(self) -> bool:
        return self._functions is not None

    def fit(self, recordings: list[Recording], *, may_sample: bool) -> None:
        """Switch each on or off. Overlapping runs share a sampler, at the highest rate of any."""
        spans = [name for each in recordings for name in each.settings.functions]
        if spans and not self._functions:
            # It loads cProfile, whose `import profile` may find a script of that name.
            from stepwatch.record.spans.function_profiles import FunctionProfiles

            self._functions = FunctionProfiles(self._add_note)
        profile_functions(spans, self._functions)

        rates = [x.settings.sample_rate for x in recordings if x.settings.sample_rate != 0]
        if rates and may_sample:
            with faults.contained("stack sampling"):
                is_worker = any(each.worker for each in recordings)
                self._sampler = self._sampler or StackSampler(self._add_note, is_worker)
                for recording in recordings:
                    recording.samples.table = self._sampler.table
                self._sampler.start(max(filter(None, rates), default=None))
        elif self._sampler:
            self._sampler.stop()

    def stop(self) -> None:
        if self._functions:
            self._functions.stop()
        self.fit([], may_sample=False)

    def begin_again(self) -> None:
        if self._sampler:
            self._sampler.begin_again()

    def count_fork(self) -> None:
        if self._sampler:
            self._sampler.count_fork()

    def take_samples(self, on_taken: Callable[[], object], *, only_trains: bool) -> list[Sample]:
        if not self._sampler:
            return []
        try:
            return self._sampler.take(
                on_taken, only_trains=only_trains, backwards=counts().backwards
            )
        except Exception as error:
            self._sampler.stop()
            faults.report("stack sampling", error)
            return []

    def take_call_counts(self) -> dict[str, CallCounts]:
        with faults.contained("function profiling"):
            return self._functions.take() if self._functions else {}
        return {}
