"""The kinds of finding, a file for each. A file whose name starts with `_` is no kind."""

import importlib
from collections.abc import Iterator
from typing import Any, Final

from stepwatch.analysis.findings._kind import Check, Kind
from stepwatch.analysis.schema.parts import Finding

# If two kinds could explain the same time, the one higher in this list gets it. So a cause that
# has a kind of its own stands above those that only describe a pattern.
_FILES = [
    "out_of_memory",
    "memory_growth",
    "recompile",
    "oversubscription",
    "debug_mode",
    "checkpoint",
    "needless_gradients",
    "validation",
    "environment",
    "rollout",
    "transfer",
    "device_sync",
    "gc",
    "loader_startup",
    "denormals",
    "slowdown",
    "input",
    "spikes",
    "graph_breaks",
    "small_operators",
    "host_code",
    "optimizer",
    "padding",
    "recomputation",
    "layout",
    "precision",
    "launch_bound",
    "device_idle",
    "repeated_setup",
    "straggler",
    "communication",
    "hang",
]

KINDS: Final[dict[str, Kind]] = {
    kind.name: kind for kind in (importlib.import_module(f"{__name__}.{x}").KIND for x in _FILES)
}


def checks_on(source: type) -> list[tuple[Kind, Check[Any]]]:
    """The checks that read this type of source, in the order in which they take their turns."""
    names = list(KINDS)
    checks = [(kind, x) for kind in KINDS.values() for x in kind.checks if x.source is source]
    return sorted(checks, key=lambda x: (names.index(x[1].after or x[0].name), bool(x[1].after)))


def findings_in(source: object, failures: list[str] | None = None) -> Iterator[Finding]:
    """Runs each check that reads `source`. Given `failures`, one that raises is noted there."""
    for kind, check in checks_on(type(source)):
        try:
            yield from map(kind.finding, check.find(source))
        except Exception as error:
            if failures is None:
                raise
            failures.append(f"The check for {kind.name} failed ({type(error).__name__}: {error}).")
