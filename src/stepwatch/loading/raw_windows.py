"""Turns the file that Kineto wrote into a window in the run folder. It runs in a helper process."""

import json
import os
from pathlib import Path
from typing import BinaryIO

import msgspec

from stepwatch.analysis.reports.one_trace import reduce_trace
from stepwatch.analysis.schema.trace import Operator
from stepwatch.analysis.trace.table_rows import total_operators
from stepwatch.loading.windows import open_window, write_summary
from stepwatch.store.requests import RawWindow
from stepwatch.store.trace_names import restored
from stepwatch.system.helper_processes import OnProgress, ignore_progress
from stepwatch.traces.document import Document
from stepwatch.traces.errors import Damage
from stepwatch.traces.stream import CHUNK_BYTES, text_chunks


def save_window(
    window: RawWindow, on_progress: OnProgress
) -> tuple[list[Operator], list[Operator]] | None:
    """Write the trace and its summary into the run folder, unless it holds nothing.

    Return its table of operators, and the sum of that and the earlier windows'.
    """
    path = Path(window.path)
    if not os.path.exists(window.raw):
        raise OSError(f"torch wrote no trace to {os.path.dirname(window.raw)}. Is that disk full?")
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f".{path.name}")
    try:
        with open(window.raw, "rb") as source, draft.open("wb") as target:
            _rewrite(source, target, window)
        reduced = reduce_trace(open_window(draft))
        summary = reduced.summary
        if not (
            window.has_steps
            or summary.kernels
            or any(x.category == "operator" for x in summary.operators)
        ):
            return None
        write_summary(path, reduced)
        draft.replace(path)
        return summary.operators, total_operators([*window.earlier_operators, *summary.operators])
    finally:
        draft.unlink(missing_ok=True)


def _rewrite(source: BinaryIO, target: BinaryIO, window: RawWindow) -> None:
    """Copy Kineto's trace as strict JSON, with names as they were given."""
    split = msgspec.json.Decoder(list[msgspec.Raw]).decode
    step = window.unfinished_step
    unwanted = None if step is None else b'"ProfilerStep#%d"' % step

    def events_in(text: bytes) -> bytes:
        events = split(text)
        if unwanted and unwanted in text:
            return restored(b",\n".join(x for x in map(bytes, events) if unwanted not in x))
        return restored(text[1:-1])

    damage = Damage()
    chunks = text_chunks(source, damage, ignore_progress)
    document = Document(chunks, events_in, damage, CHUNK_BYTES, keeps_all_metadata=True)
    written = {"traceName"}  # which is the scratch file's

    def new_members() -> list[bytes]:
        metadata = dict(document.metadata)
        if window.world_size > 1:
            ranks = {"rank": window.rank, "world_size": window.world_size}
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
