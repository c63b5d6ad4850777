"""What the helper process does with a window. The training process imports only the names."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import msgspec

from stepwatch.store.trace_names import restored

if TYPE_CHECKING:
    from stepwatch._parallel import OnProgress
    from stepwatch.analysis.traces.report import Operator


class Job(NamedTuple):
    raw: str
    path: str
    unfinished_step: int | None
    has_steps: bool
    rank: int
    world_size: int


def digest(job: Job, on_progress: OnProgress) -> list[Operator] | None:
    """Write the trace and its summary into the run folder, unless it holds nothing."""
    from stepwatch._trace_files import open_trace
    from stepwatch.analysis.traces.summary import reduce_trace
    from stepwatch.traces.sources import Source
    from stepwatch.windows.summaries import write_summary

    path = Path(job.path)
    if not os.path.exists(job.raw):
        raise OSError(f"torch wrote no trace to {os.path.dirname(job.raw)}. Is that disk full?")
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f".{path.name}")
    try:
        with open(job.raw, "rb") as source, draft.open("wb") as target:
            _rewrite(source, target, job)
        reduced = reduce_trace(open_trace(Source(str(draft), None)))
        summary = reduced.summary
        if not (
            job.has_steps
            or summary.kernels
            or any(x.category == "operator" for x in summary.operators)
        ):
            return None
        write_summary(path, reduced)
        draft.replace(path)
        return summary.operators
    finally:
        draft.unlink(missing_ok=True)


def _rewrite(source: BinaryIO, target: BinaryIO, job: Job) -> None:
    """As strict JSON, with names as they were given."""
    from stepwatch.traces.document import Document
    from stepwatch.traces.faults import Damage
    from stepwatch.traces.stream import CHUNK_BYTES, text_chunks

    split = msgspec.json.Decoder(list[msgspec.Raw]).decode
    unwanted = (
        b'"ProfilerStep#%d"' % job.unfinished_step if job.unfinished_step is not None else None
    )

    def events_in(text: bytes) -> bytes:
        events = split(text)
        if unwanted and unwanted in text:
            return restored(b",\n".join(x for x in map(bytes, events) if unwanted not in x))
        return restored(text[1:-1])

    damage = Damage()
    chunks = text_chunks(source, damage, lambda size: None)
    document = Document(chunks, events_in, damage, CHUNK_BYTES, keeps_all_metadata=True)
    written = {"traceName"}  # which is the scratch file's

    def new_members() -> list[bytes]:
        metadata = dict(document.metadata)
        if job.world_size > 1:
            ranks = {"rank": job.rank, "world_size": job.world_size}
            metadata.setdefault("distributedInfo", json.dumps(ranks).encode())
        members = [
            b"%b: %b" % (json.dumps(x).encode(), metadata[x]) for x in metadata if x not in written
        ]
        written.update(metadata)
        return members

    batches = filter(bytes.strip, document.batches())
    first = next(batches, b"")
    target.write(b"{%b" % b",\n".join([*new_members(), b'"traceEvents": [' + first]))
    for batch in batches:
        target.write(b"," + batch)
    target.write(b",\n".join([b"]", *new_members()]) + b"}\n")
    if damage.lacks_events:
        raise OSError("torch's trace was cut short. Is the temporary folder's disk full?")
