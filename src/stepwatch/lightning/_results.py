"""What PyTorchProfiler has recorded for one report, in the forms that torch gives it."""

from collections import deque
from typing import Any

from stepwatch.api.key_averages import Average, torchs_table
from stepwatch.lightning._packages import import_torch
from stepwatch.store.trace_names import decoded


class Results:
    """The operators and notes of one report, and torch's events for its newest windows."""

    def __init__(self, keep: int, profile_memory: bool, with_flops: bool) -> None:
        self.averages: list[Average] = []
        self.notes: list[str] = []
        self._profiles = deque[Any](maxlen=keep)  # torch's, with their events unread
        self._list_options = {"profile_memory": profile_memory, "with_flops": with_flops}
        self._events: Any = None
        self._by_action: dict[str, list[Any]] | None = None

    def keep(self, profile: Any) -> None:
        self._profiles.append(profile)
        self._events = self._by_action = None

    def replace_events(self, events: Any) -> None:
        self._profiles.clear()
        self._events, self._by_action = events, None

    def events(self) -> Any:
        if self._events is None and self._profiles:
            events = [event for profile in self._profiles for event in profile.events()]
            for event in events:
                event.name = decoded(event.name)
            device = next((each.use_device for each in events if each.use_device), None)
            event_list = import_torch().autograd.profiler_util.EventList
            self._events = event_list(events, use_device=device, **self._list_options)
            self._events._tree_built = True
        return self._events

    def by_action(self, labels: dict[str, str]) -> dict[str, list[Any]]:
        """The events inside each action. `labels` gives the action that a label stands for."""
        if self._by_action is None:
            self._by_action = {}
            for event in self.events() or ():
                around, parent = set(), event
                while parent:
                    around |= {labels[parent.name]} if parent.name in labels else set()
                    parent = parent.cpu_parent
                for action in around:
                    self._by_action.setdefault(action, []).extend(
                        [event] * (event.name not in labels)
                    )
        return self._by_action

    def table(self, **options: Any) -> str:
        nested = self._nested_names() if options.get("top_level_events_only") else ()
        return torchs_table(self.averages, self._list_options, nested, **options)

    def _nested_names(self) -> set[str]:
        events = self.events() or ()
        return {x.key for x in events} - {x.key for x in events if not x.cpu_parent}
