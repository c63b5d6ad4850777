"""Reads many trace files, and reduces each before it takes the next."""

import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from stepwatch.analysis.reports.one_trace import reduce_trace
from stepwatch.analysis.reports.traces import combine
from stepwatch.analysis.schema.trace import TraceReport
from stepwatch.analysis.trace.notes import LEFT_OUT
from stepwatch.analysis.trace.trace_data import TraceData
from stepwatch.analysis.views.traces import view_of, with_detail
from stepwatch.analysis.views.view import View
from stepwatch.loading.sources import TraceFile
from stepwatch.system.errors import InputError
from stepwatch.system.helper_processes import (
    HelperDied,
    OnProgress,
    ignore_progress,
    map_in_processes,
)
from stepwatch.system.limits import Limits
from stepwatch.system.units import counted
from stepwatch.traces.errors import NoTrace, Unreadable
from stepwatch.traces.reader import read_trace

_Result = TypeVar("_Result")

_WORTH_A_PROCESS_BYTES = 200_000  # packed, this takes as long to read as a process to start
_MEMORY_PER_BYTE = 5  # of a gzipped file, which is what reading it may need
_MEMORY_PER_PROCESS = 100_000_000  # bytes, for an interpreter with numpy before it reads anything
_LIKE_A_TRACE = re.compile(r"(?i)(\.json|\.gz|trace[^/\\]*)$")
_NAMED_FILES = 3  # in one sentence
_MAX_PACKED_BYTES = 400_000_000  # a larger file is hardly a gzipped one


class _Failure(NamedTuple):
    """A file that could not be read, and why."""

    source: TraceFile
    cause: str
    is_other_kind: bool = False

    def __str__(self) -> str:
        return f"{self.source.name} {self.cause}"

    @property
    def is_bystander(self) -> bool:
        """Whether it is a log or the like, that only happens to lie in the folder."""
        source = self.source
        return self.is_other_kind and not (source.is_named or _LIKE_A_TRACE.search(source.name))


def open_trace(source: TraceFile, on_read: OnProgress = ignore_progress) -> TraceData:
    """A whole trace, ready for analysis. Raises Unreadable."""
    with source.open() as file:
        return TraceData(read_trace(file, source.name, on_read))


def report_on_files(
    sources: list[TraceFile], by: str, on_read: OnProgress = ignore_progress
) -> TraceReport:
    return combine(*reduce_files(sources, functools.partial(reduce_trace, by=by), on_read))


def report_with_view(
    sources: list[TraceFile], by: str, on_read: OnProgress = ignore_progress
) -> tuple[TraceReport, View]:
    pairs, notes = reduce_files(sources, functools.partial(with_detail, by=by), on_read)
    report = combine([reduced for reduced, _ in pairs], notes)
    return report, view_of(report, [detail for _, detail in pairs])


def reduce_files(
    sources: list[TraceFile], reduce: Callable[[TraceData], _Result], on_read: OnProgress
) -> tuple[list[_Result], list[str]]:
    """What `reduce` makes of each trace, and notes on the files that were left out.

    Raises InputError if none can be read.
    """
    work = functools.partial(_reduce, reduce)
    answers = map_in_processes(work, sources, _processes(sources), on_read)
    died = "ended the process that read it, perhaps for lack of memory. Report on it alone"
    results = [
        _Failure(source, died) if isinstance(answer, HelperDied) else answer
        for answer, source in zip(answers, sources, strict=True)
    ]
    traces = [each for each in results if not isinstance(each, _Failure)]
    return traces, _left_out([each for each in results if isinstance(each, _Failure)], len(traces))


def each_trace(sources: list[TraceFile], notes: list[str]) -> Iterator[TraceData]:
    """Each whole trace in turn. Notes on the files left out are added to `notes` at the end."""
    failures = []
    for source in sources:
        result = _reduce(lambda trace: trace, source, ignore_progress)
        if isinstance(result, _Failure):
            failures.append(result)
        else:
            yield result
    notes += _left_out(failures, len(sources) - len(failures))


def _left_out(failures: list[_Failure], read: int) -> list[str]:
    others = len(failures) - 1
    bystanders = [each.source.name for each in failures if each.is_bystander]
    failures = [each for each in failures if not each.is_bystander]
    if not read and not failures:
        raise InputError(
            f"{_listed(bystanders)}: neither a stepwatch run nor a torch.profiler trace. Record a "
            "run with `stepwatch run train.py`"
        )
    if not read:
        raise InputError(f"{failures[0]}" + ". No other file can be read either" * bool(others))
    notes = [f"{LEFT_OUT} {each}." for each in failures]
    if bystanders:
        notes.append(f"Left out, as no traces: {_listed(bystanders)}.")
    return notes


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMED_FILES
    return ", ".join(names[:_NAMED_FILES]) + f" and {counted(more, 'more file')}" * (more > 0)


def _processes(sources: list[TraceFile]) -> int:
    if len(sources) < 2 or not all(each.opens_anywhere for each in sources):
        return 1
    sizes = [_WORTH_A_PROCESS_BYTES if x.size_bytes is None else x.size_bytes for x in sources]
    limits = Limits()
    fitting = limits.free_memory_bytes() // (_MEMORY_PER_PROCESS + _memory_for(max(sizes)))
    worthwhile = sum(sizes) // _WORTH_A_PROCESS_BYTES
    return min(len(sources), math.ceil(limits.cores()), fitting, worthwhile)


def _memory_for(size_bytes: int) -> int:
    """The memory that reading a file may need, whether it is plain or gzipped."""
    return max(size_bytes // 2, min(size_bytes, _MAX_PACKED_BYTES) * _MEMORY_PER_BYTE)


def _reduce(
    function: Callable[[TraceData], _Result], source: TraceFile, on_read: OnProgress
) -> _Result | _Failure:
    try:
        return function(open_trace(source, on_read))
    except Unreadable as error:
        is_other_kind = isinstance(error, NoTrace) or not source.size_bytes
        return _Failure(source, str(error), is_other_kind)
    except MemoryError:
        return _Failure(source, "does not fit in the free memory. Profile fewer steps")
    except Exception as error:  # the other files' report still holds
        cause = f"{type(error).__name__}: {error}"
        return _Failure(source, f"could not be analysed, which is a fault in stepwatch ({cause})")
