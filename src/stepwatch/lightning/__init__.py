"""stepwatch for Lightning, and classes that stand in for Lightning's own profilers."""

from stepwatch.lightning._advanced import AdvancedProfiler
from stepwatch.lightning._base import PassThroughProfiler, Profiler
from stepwatch.lightning._labels import RegisterRecordFunction
from stepwatch.lightning._options import Options as Options  # private, but in pickles
from stepwatch.lightning._pytorch import PyTorchProfiler
from stepwatch.lightning._simple import SimpleProfiler
from stepwatch.lightning._stepwatch import StepwatchProfiler
from stepwatch.system.errors import InputError

__all__ = [
    "AdvancedProfiler",
    "PassThroughProfiler",
    "Profiler",
    "PyTorchProfiler",
    "RegisterRecordFunction",
    "SimpleProfiler",
    "StepwatchProfiler",
    "from_name",
]

_BY_NAME: dict[str, type[Profiler]] = {
    "simple": SimpleProfiler,
    "advanced": AdvancedProfiler,
    "pytorch": PyTorchProfiler,
    "stepwatch": StepwatchProfiler,
}


def from_name(name: str | bool | None) -> Profiler:
    """The profiler for a command-line value. None gives one that does nothing."""
    if name is None:
        return PassThroughProfiler()
    key = "simple" if name is True else name.lower() if isinstance(name, str) else ""
    if key not in _BY_NAME:
        raise InputError(
            f"there is no profiler called {name!r}. "
            'Give "simple" or True, "advanced", "pytorch", "stepwatch", or None'
        )
    return _BY_NAME[key]()


for _name in (*__all__, "Options"):
    globals()[_name].__module__ = __name__  # so that pickles and configs hold the public name
