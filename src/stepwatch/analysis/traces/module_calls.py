"""The calls of modules in a trace, and the tree that the modules form."""

import re
from collections.abc import Iterator

import numpy as np

from stepwatch.analysis.traces.host import Host
from stepwatch.analysis.traces.tree import Tree
from stepwatch.store.trace_names import MODULE_PATH
from stepwatch.traces.columns import Ids, Kind, Ranges

_MODULE_FRAME = "nn.Module: "  # torch's, with a class and a number


class ModuleCalls:
    """Modules are numbered from 1, each after the one that it is in. 0 is none."""

    def __init__(self, host: Host) -> None:
        frames = host.columns.frames
        for prefix in (MODULE_PATH, _MODULE_FRAME):
            mask = host.labelled(re.escape(prefix), Kind.FRAME)[frames.label]
            if mask.any():
                break
        self.tree = Tree(
            Ranges(
                frames.start_ns[mask], frames.end_ns[mask], frames.label[mask], frames.thread[mask]
            )
        )
        labels = np.append(self.tree.label, np.int32(-1))
        by_time = np.argsort(self.tree.start, kind="stable")
        first_calls = by_time[np.sort(np.unique(labels[by_time], return_index=True)[1])]
        names = {x: host.labels[x].name.removeprefix(prefix) for x in labels[first_calls].tolist()}

        self.paths, self.parents = [""], [0]
        number = np.zeros(len(host.labels) + 1, np.int32)
        if prefix == MODULE_PATH:
            numbers: dict[str, int] = {}
            for label, path in sorted(names.items(), key=lambda each: len(each[1])):
                parent = next((numbers[x] for x in _outer_paths(path) if x in numbers), 0)
                number[label] = numbers[path] = self._add(path, parent)
        else:  # a module belongs to the one that first called it
            for call, (label, name) in zip(first_calls.tolist(), names.items(), strict=True):
                parent = int(number[labels[self.tree.parent[call]]])
                number[label] = self._add(
                    f"{self.paths[parent]}.{name}" if parent else name, parent
                )
        self.of_call: Ids = number[labels]  # index -1 gives 0

    def __len__(self) -> int:
        return len(self.tree)

    def _add(self, path: str, parent: int) -> int:
        self.paths.append(path)
        self.parents.append(parent)
        return len(self.paths) - 1


def _outer_paths(path: str) -> Iterator[str]:
    while path := path.rpartition(".")[0]:
        yield path
