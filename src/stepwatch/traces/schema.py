"""The fields of an event that are read, in every spelling since 2021."""

from decimal import Decimal
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from msgspec import Raw, Struct, field
from numpy.typing import NDArray

from stepwatch.traces.columns import Ints

Int = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Kind = TypeVar("_Kind", bound=Struct)

NOTHING = Raw()
_EXACT_FLOAT_US = 2**43  # below this, a double tells nanoseconds apart
_MAX_TIME_US = 4e15  # a later time would not fit in 62 bits as nanoseconds
_MAX_DURATION_US = 1e12  # over eleven days, which no real event lasts
_values = msgspec.json.Decoder(list[Raw]).decode
_members = msgspec.json.Decoder(dict[str, Raw]).decode


class Args(Struct, gc=False, frozen=True):
    """The arguments of an event that are read. All others are skipped while decoding."""

    external: Int = field(name="External id", default=0)
    sequence: Int = field(name="Sequence number", default=-1)
    values: Raw = field(name="Concrete Inputs", default=NOTHING)
    types: Raw = field(name="Input type", default=NOTHING)
    dims: Raw = field(name="Input Dims", default=NOTHING)
    device: Int | None = None
    correlation: Int = 0
    copied: Int | None = field(name="bytes", default=None)
    reserved: Int = field(name="Total Reserved", default=-1)
    allocated: Int = field(name="Total Allocated", default=-1)
    change: Int = field(name="Bytes", default=0)
    address: Int = field(name="Addr", default=0)
    device_id: Int = field(name="Device Id", default=-1)
    device_type: Int = field(name="Device Type", default=0)
    stack: str | None = field(name="Call stack", default=None)
    collective: str | None = field(name="Collective name", default=None)
    group: str | int | None = field(name="Process Group Name", default=None)
    elements: Int | None = field(name="In msg nelems", default=None)
    dtype: str | None = None
    size: Int | None = None
    old_external: Int = field(name="external id", default=0)
    old_dims: Raw = field(name="Input dims", default=NOTHING)


class KinetoEvent(Struct, gc=False):
    """One event in the Trace Event format, with times in microseconds."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = ""
    tid: int | str = ""
    ts: Int | float | None = None
    dur: Int | float | None = None
    args: Args = Args()


class _ExactTime(Struct, gc=False):
    """An event's start as a decimal, for when a double would lose its nanoseconds."""

    ts: Decimal = Decimal(0)


class EventBatch(NamedTuple):
    """Decoded events, with the JSON that they came from."""

    events: list[KinetoEvent]
    text: bytes


_events = msgspec.json.Decoder(list[KinetoEvent], strict=False).decode


def decode(text: bytes) -> EventBatch:
    try:
        return EventBatch(_events(text), text)
    except msgspec.ValidationError:
        return EventBatch([_as_far_as_it_fits(each, KinetoEvent) for each in _values(text)], text)


def _as_far_as_it_fits(value: Raw, kind: type[_Kind]) -> _Kind:
    """Decode a value, and leave out the fields that have the wrong type.

    Annotations carry arguments of any type under any name, which must not cost the event.
    """
    try:
        return msgspec.json.decode(value, type=kind, strict=False)
    except msgspec.ValidationError:
        members = _members(value) if bytes(value).startswith(b"{") else {}
    fitting: dict[str, Any] = {}
    for name, key in zip(kind.__struct_fields__, kind.__struct_encode_fields__, strict=True):
        if key == "args" and key in members:
            fitting[name] = _as_far_as_it_fits(members[key], Args)
        elif key in members:
            try:
                alone = msgspec.json.encode({key: members[key]})
                fitting[name] = getattr(msgspec.json.decode(alone, type=kind, strict=False), name)
            except msgspec.ValidationError:
                continue
    return kind(**fitting)


def times_of(events: list[KinetoEvent], batch: EventBatch) -> tuple[Ints, Ints, NDArray[np.bool_]]:
    """The start and duration of some of a batch's events, and whether those are usable.

    Both are exact to the nanosecond.
    """
    stamps = [event.ts for event in events]
    start_us = np.array(stamps, np.float64)
    duration_us = np.array([event.dur for event in events], np.float64)
    is_usable = (np.abs(start_us) < _MAX_TIME_US) & (np.abs(duration_us) < _MAX_DURATION_US)
    is_usable &= duration_us >= 0
    start_us[~is_usable] = duration_us[~is_usable] = 0
    start_ns = _nanoseconds(start_us)
    coarse = np.flatnonzero(np.abs(start_us) >= _EXACT_FLOAT_US).tolist()
    if coarse and float in set(map(type, stamps)):
        exact = dict(zip(map(id, batch.events), _exact_times(batch.text), strict=True))
        start_ns[coarse] = [round(exact[id(events[at])].ts.scaleb(3)) for at in coarse]
    return start_ns, _nanoseconds(duration_us), is_usable


def _nanoseconds(microseconds: NDArray[np.float64]) -> Ints:
    whole = np.floor(microseconds)
    return whole.astype(np.int64) * 1000 + np.rint((microseconds - whole) * 1000).astype(np.int64)


def _exact_times(text: bytes) -> list[_ExactTime]:
    try:
        return msgspec.json.decode(text, type=list[_ExactTime])
    except msgspec.ValidationError:
        return [_as_far_as_it_fits(each, _ExactTime) for each in _values(text)]
