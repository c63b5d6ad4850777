"""The ways in which a report shows itself in Python."""

import html
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

_Shown = TypeVar("_Shown", bound="Shown")


class Shown:
    """A mixin. A report holds no steps or stacks, so its page reads those when it is drawn."""

    __slots__ = ()

    @classmethod
    def _of(cls: type[_Shown], figures: msgspec.Struct, read_view: Callable[[], Any]) -> _Shown:
        report = cls(**msgspec.structs.asdict(figures))
        vars(report)["_read_view"] = read_view
        return report

    def to_dict(self) -> dict[str, Any]:
        as_dict: dict[str, Any] = msgspec.to_builtins(self)
        return as_dict

    def to_html(self) -> str:
        """The page, as `stepwatch report --html` writes it."""
        try:
            view = vars(self).get("_read_view", lambda: None)()
        except (OSError, ValueError):  # the files have gone, and the tables are still right
            view = None
        return self._page(view)

    def _page(self, view: Any) -> str:
        raise NotImplementedError

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        # In a frame, so that its styles and the notebook's leave each other alone.
        return (
            '<div><iframe title="stepwatch report" sandbox="allow-scripts" '
            'style="width:100%;height:720px;border:0;resize:vertical" '
            f'srcdoc="{html.escape(self.to_html())}"></iframe></div>'
        )
