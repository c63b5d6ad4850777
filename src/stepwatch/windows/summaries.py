"""A window's analysis, kept beside its trace so that a report need not read that again.

It is only a cache: one that is missing, or from another release, is worked out anew.
"""

from pathlib import Path

import msgspec
import numpy as np

from stepwatch._version import __version__
from stepwatch.analysis.traces.collectives import Calls, Series
from stepwatch.analysis.traces.summary import Reduced
from stepwatch.store.folder import summary_of

_Stored = tuple[str, Reduced, list[tuple[Series, list[list[int]]]]]


def write_summary(trace: Path, reduced: Reduced) -> None:
    calls = [(series, [x.tolist() for x in each]) for series, each in reduced.collectives.items()]
    stored = (__version__, reduced._replace(collectives={}), calls)
    summary_of(trace).write_bytes(msgspec.msgpack.encode(stored))


def read_summary(trace: Path) -> Reduced | None:
    try:
        version, reduced, calls = msgspec.msgpack.decode(
            summary_of(trace).read_bytes(), type=_Stored
        )
        collectives = {series: Calls(*np.array(each, np.int64)) for series, each in calls}
    except (OSError, ValueError, TypeError, msgspec.DecodeError):
        return None
    return reduced._replace(collectives=collectives) if version == __version__ else None
