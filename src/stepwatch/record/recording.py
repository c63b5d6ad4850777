"""One process's part of one run: decides what is written, and when."""

import math
import os
from collections import deque
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from stepwatch.record import identity
from stepwatch.record.lifecycle.collectives import collectives
from stepwatch.record.loader_worker import WorkerMeter
from stepwatch.record.memory.resources import combine_samples
from stepwatch.record.native.core import CORE_NAME, core
from stepwatch.record.sampling.samples import Sample, SampleLog
from stepwatch.record.spans.call_log import Call, CallLog
from stepwatch.record.spans.profile_files import CallCounts, ProfileFiles
from stepwatch.record.steps.model_updates import UpdateLog
from stepwatch.record.steps.timeline import StepTimeline
from stepwatch.record.writer_thread import WriterThread
from stepwatch.store import records
from stepwatch.store.folder import end_launch, read_launch
from stepwatch.store.liveness import this_process
from stepwatch.store.memory_records import FatalError, HolderSearch, MemoryLevel
from stepwatch.store.records import Launch, Outcome, Record, ResourceReading, Settings, SpanTotals
from stepwatch.store.rows import PHASES, ROW
from stepwatch.system.unpatched import time

# Spans and resources are written less often as the run ages, so that a week's run stays small.
_INTERVAL_SHARE_OF_AGE = 1 / 30
# A young run's are not written at every reading, and a kill loses five minutes of them at most.
_MIN_INTERVAL_NS, _MAX_INTERVAL_NS = 150_000_000, 300_000_000_000
_MERGING_SHARE_OF_AGE = 1 / 5  # for the samples of workers and other threads
_WORTH_KEEPING_NS = 10_000_000_000  # of samples with no loop, in case the process is killed
_MAX_UNSENT = 4096  # records, so that memory stays flat in a process that never gets a file


class Recording:
    """The records of one process in one run, from the collector's hands to the writer's."""

    def __init__(
        self,
        launch_file: Path,
        settings: Settings,
        own_launch: Launch | None = None,
        age_s: float = 0,
    ) -> None:
        """`own_launch` is given by the process that started the run, and must end it."""
        self.launch_file = launch_file
        self.settings = settings
        self.samples, self.calls = SampleLog(), CallLog()
        self.worker: WorkerMeter | None = None
        self.inherited = own_launch is None
        self._own_launch = own_launch
        self._was_signalled = False
        self._started_ns = core.now_ns() - round(age_s * 1e9)
        self._started_at = time.time() - age_s
        self._id = own_launch.owner if own_launch else this_process(self._started_at)
        self._timeline = StepTimeline(core.now_ns())
        self.totals, self.position = self._timeline.totals, self._timeline.position
        self._updates, self._environment_counts = UpdateLog(), (0, 0, 0, 0)
        self.sampled_since_ns: int | None = None  # if that was before any sign of a loop
        self._writer: WriterThread | None = None
        self._info: records.Process | None = None
        self._pending: list[Record] = []
        self._notes: set[str] = set()
        self._spans: dict[str, SpanTotals] = {}
        self._resources: ResourceReading | None = None
        self._progress: tuple[int | None, int] | None = None
        self._passes_in_stall: int | None = None
        self._profiles = ProfileFiles(launch_file.parent)
        self._summarised_ns = self._merged_ns = 0
        self._has_content = False
        self.first_step = 0  # the process's count of steps when this recording began
        self.inbox = deque[Record]()  # from any thread
        self.collected_ns = 0  # all events before this have been added
        self.on_tick: Callable[[], None] | None = None

    @property
    def is_open(self) -> bool:
        return not self._writer or self._writer.is_open

    def add_events(self, events: bytes, samples: list[Sample]) -> None:
        wanted = samples if self.settings.sample_rate != 0 else []
        for sample in self._timeline.feed(events, wanted):
            self.samples.merge(sample)
        core.make_way()
        self._updates.feed(events)
        self.samples.add_single(self._timeline.take_samples())
        if self._timeline.left_out_threads:
            self.add_note("Too many threads ran a loop. The latest ones are not covered.")

    def add_spans(self, totals: list[SpanTotals], calls: list[Call]) -> None:
        self.calls.add(calls, in_worker=self.worker is not None)
        records.add_spans(self._spans, totals)

    def add_resources(self, sample: ResourceReading) -> None:
        self.totals.resources = sample
        self._resources = combine_samples(self._resources, sample) if self._resources else sample

    def keep_resources(self, now_ns: int) -> None:
        """Queue a reading between flushes, or the next one would be merged with it."""
        if self._resources and self._is_due(self._summarised_ns, _INTERVAL_SHARE_OF_AGE, now_ns):
            self.add_record(self._resources)
            self._resources = None

    def add_profiles(self, profiles: dict[str, CallCounts]) -> None:
        for span in profiles.keys() & self.settings.functions:
            self._profiles.add(span, profiles[span])

    def add_record(self, record: Record) -> None:
        if isinstance(record, records.Stall):
            self._passes_in_stall = self._timeline.passes if record.idle_ns else None
        if self.first_step:
            record = _counted_from(self.first_step, record)
        if len(self._pending) < _MAX_UNSENT:
            self._pending.append(record)

    def add_stage(self, stage: records.Stage) -> None:
        """Begin a trainer's stage. The spans and samples so far are the previous stage's."""
        self._has_content = True
        self._summarise(stage.time_ns)
        self._add_samples(stage.time_ns, merged_too=True)
        self._pending.append(stage)

    def write_at_next_tick(self) -> None:
        self._has_content, self._summarised_ns = True, 0

    def add_note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self._pending.append(records.Note(records.storable(text)))

    def add_signal(self, number: int) -> None:
        self._was_signalled = True
        self._pending.append(records.Signal(number))

    def in_folder(self, name: str, chore: Callable[[], None]) -> None:
        """Have the writer do work that a stalled disk would block, once there is a file."""
        if self._writer:
            self._writer.do(name, chore)

    def flush(self, now_ns: int, *, everything: bool) -> None:
        self._empty_inbox(self.collected_ns)
        rows = list(self._timeline.changes())
        core.make_way()
        self._add_rows(rows)
        self._has_content |= now_ns - (self.sampled_since_ns or now_ns) > _WORTH_KEEPING_NS
        if self._is_worth_a_file(rows):
            if everything or self._is_due(self._summarised_ns, _INTERVAL_SHARE_OF_AGE, now_ns):
                self._summarise(now_ns)
            is_due = everything or self._is_due(self._merged_ns, _MERGING_SHARE_OF_AGE, now_ns)
            self._add_samples(now_ns, merged_too=is_due)
            core.make_way()
            self._add_progress(with_calls=any(isinstance(x, records.Stall) for x in self._pending))
            self._send()
        if self.on_tick:
            self.on_tick()
        if everything and self._writer:
            self._writer.wait()

    def finish(self, now_ns: int, outcome: Outcome, *, even_if_empty: bool) -> None:
        outcome = "interrupted" if self._was_signalled else outcome
        self._empty_inbox(math.inf)
        end_ns = now_ns if outcome == "complete" else None
        rows = list(self._timeline.changes(final=True, end_ns=end_ns))
        self._add_rows(rows)
        if even_if_empty or self._own_launch or self._is_worth_a_file(rows):
            self._summarise(now_ns)
            self.samples.add_single(self._timeline.take_samples(final=True))
            self._add_samples(now_ns, merged_too=True)
            self._add_progress(with_calls=True)
            self._pending.append(records.End(now_ns, outcome))
            self._send(final=True)
        if self._writer:
            self._writer.close()
        if self._own_launch:
            end_launch(self.launch_file, self._own_launch, outcome)

    def _add_rows(self, rows: list[records.Rows]) -> None:
        excerpts = list(self._timeline.take_excerpts())
        for excerpt in excerpts:
            self.calls.choose(excerpt)
        self._pending += [*rows, *excerpts, *self.calls.take()]

    def _add_progress(self, *, with_calls: bool) -> None:
        # An exception that ends a standstill drops the loader, which has not run out.
        passes = self._timeline.passes if self._passes_in_stall is None else self._passes_in_stall
        progress = collectives.progress(passes, with_calls=with_calls)
        if progress and (with_calls or self._progress != (progress.collectives, progress.passes)):
            self._progress = progress.collectives, progress.passes
            self._pending.append(progress)

    def _empty_inbox(self, until_ns: float) -> None:
        """A failure waits for the events before it, which say what phase it came in."""
        self._has_content |= bool(self.inbox)
        for record in [self.inbox.popleft() for _ in range(len(self.inbox))]:
            if isinstance(record, FatalError) and record.time_ns > until_ns:
                self.inbox.append(record)
                continue
            placed = self._with_phase(record) if isinstance(record, FatalError) else record
            self._pending.append(_counted_from(self.first_step, placed))

    def _with_phase(self, failure: FatalError) -> FatalError:
        """A traceback shows neither the script's own validation, nor its code between the hooks."""
        if failure.step is None or not (position := self._timeline.position()):
            return failure
        is_validation = position.is_evaluating and failure.step
        phase = "validation" if is_validation else failure.phase or PHASES[position.phase]
        return replace(failure, phase=phase)

    def _is_worth_a_file(self, rows: list[records.Rows]) -> bool:
        is_kept_worker = self.worker is not None and self.worker.is_kept
        self._has_content |= bool(self._spans) or _has_more_than_set_up(rows) or is_kept_worker
        return self._has_content

    def _is_due(self, last_ns: int, share_of_age: float, now_ns: int) -> bool:
        interval_ns = (now_ns - self._started_ns) * share_of_age
        return now_ns - last_ns >= min(max(interval_ns, _MIN_INTERVAL_NS), _MAX_INTERVAL_NS)

    def _add_samples(self, now_ns: int, *, merged_too: bool) -> None:
        self._pending += self.samples.take(merged_too=merged_too)
        if merged_too:
            self._merged_ns = now_ns
            if self.worker:
                self._pending.append(self.worker.totals())

    def _summarise(self, now_ns: int) -> None:
        self._summarised_ns = now_ns
        if self._spans:
            self._pending.append(records.Spans(now_ns, list(self._spans.values())))
        if self._resources:
            self._pending.append(self._resources)
        self._spans, self._resources = {}, None
        self._pending += self._updates.take()
        if (counts := core.get_environment_counts()) != self._environment_counts:
            self._environment_counts = counts
            # Not `now_ns`: the script has gone on since, and its steps would seem to come before.
            self._pending.append(records.EnvironmentSteps(core.now_ns(), *counts))
        if self.settings.functions:
            self._pending += self._profiles.prepare(self._describe().rank)

    def _send(self, *, final: bool = False) -> None:
        core.make_way()
        pending, self._pending = self._pending, []
        info = self._describe()
        if info != self._info:
            pending.insert(0, info)
            self._info = info
        if not self._writer:
            self._writer = WriterThread(self.launch_file.parent, self._is_wanted, self._warns)
        core.make_way()
        self._writer.send(pending, info.rank)
        if final or self._profiles.is_unsaved:  # a save that is under way may yet fail
            self._writer.do("saving function profiles", lambda: self._profiles.save(final=final))

    def _describe(self) -> records.Process:
        known = self._info
        earlier = (known.rank, known.world_size) if known else (0, 1)
        rank, world_size = identity.rank_and_world_size() or earlier
        return records.Process(
            id=self._id,
            parent_pid=known.parent_pid if known else os.getppid(),
            rank=rank,
            started_at=self._started_at,
            started_ns=self._started_ns,
            core=CORE_NAME,
            versions=identity.library_versions(),
            world_size=world_size,
            attempt=known.attempt if known else identity.attempt(),
        )

    def _warns(self) -> bool:
        """Whether to warn if writing fails. Workers would repeat their parent's warning."""
        return not (self.inherited and identity.is_helper()) or identity.is_in_a_group()

    def _is_wanted(self) -> bool:
        """Whether to go on writing. A child can outlive the `profile()` block that started it."""
        launch = read_launch(self.launch_file) if self.inherited else None
        return not (launch and launch.in_process and launch.end)


def _has_more_than_set_up(changes: list[records.Rows]) -> bool:
    """Whether a thread has more than its first row, which is always set-up."""
    return any(change.first or len(change.packed) > ROW.size for change in changes)


def _counted_from(first_step: int, record: Record) -> Record:
    """With its step as this recording counts them."""
    if isinstance(record, HolderSearch):
        level = replace(record.level, step=max(0, record.level.step - first_step))
        return replace(record, level=level)
    if isinstance(record, MemoryLevel | FatalError) and record.step is not None:
        return replace(record, step=max(0, record.step - first_step))
    return record
