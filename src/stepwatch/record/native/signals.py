"""The C module that watches signals, or nothing where it was not built."""

from typing import TYPE_CHECKING

from stepwatch.record.native.core import CORE_NAME

__all__ = ["signals"]


class _Unwatched:
    """No Python handler stands in: it would keep SIGTERM from ending a blocked process."""

    def __getattr__(self, name: str) -> object:
        return lambda *_: 0


if TYPE_CHECKING:
    from stepwatch.record.native import _signals as signals
elif CORE_NAME == "c":
    try:
        from stepwatch.record.native import _signals as signals
    except ImportError:
        signals = _Unwatched()
else:
    signals = _Unwatched()
