"""From a memory snapshot's file to its report."""

import gc

from stepwatch.analysis.reports.snapshot import snapshot_report
from stepwatch.analysis.schema.snapshot import SnapshotReport
from stepwatch.loading.sources import TraceFile
from stepwatch.snapshots.errors import BadSnapshot, too_large
from stepwatch.snapshots.reader import read_snapshot
from stepwatch.system.errors import InputError
from stepwatch.system.limits import Limits
from stepwatch.traces.errors import Unreadable


def report_on_snapshot_file(source: TraceFile) -> SnapshotReport:
    """Raises InputError if the file can't be read."""
    was_collecting = gc.isenabled()
    gc.disable()  # each collection would search millions of dicts, none of which is garbage
    try:
        with source.open() as file:
            devices = read_snapshot(file, source.size_bytes, Limits().free_memory_bytes())
        return snapshot_report(source.name, devices)
    except (BadSnapshot, Unreadable) as error:
        raise InputError(f"{source.name} {error}") from None
    except MemoryError:
        raise InputError(f"{source.name} {too_large('it does not fit in the memory')}") from None
    finally:
        if was_collecting:
            gc.enable()
