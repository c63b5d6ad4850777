"""Notes the line that switches autograd's anomaly detection on."""

from types import ModuleType

from stepwatch.instrument.patches import Patches
from stepwatch.record import faults
from stepwatch.record.places import callers_place
from stepwatch.store.model_records import SourceLine

_places: list[SourceLine | None] = [None]


def switched_on_at() -> SourceLine | None:
    return _places[0]


def install(patches: Patches, torch: ModuleType) -> None:
    is_compiling = torch.compiler.is_dynamo_compiling

    @faults.guarded("watching anomaly detection")
    def note_place() -> None:
        if not torch.is_anomaly_enabled():
            _places[0] = callers_place()

    def note(switch: object, mode: object = True, *args: object, **kwargs: object) -> None:
        if not is_compiling() and mode is True:
            note_place()

    patches.before(torch.autograd.set_detect_anomaly, "__init__", note)
    patches.before(torch.autograd.detect_anomaly, "__enter__", note)
