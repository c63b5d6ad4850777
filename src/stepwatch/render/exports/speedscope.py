"""speedscope's own format: a sampled profile for each rank, or each trace."""

import json
from collections.abc import Iterable, Iterator

from stepwatch.analysis.views.stacks import Name, Profile
from stepwatch.system.package import __version__

_SCHEMA = "https://www.speedscope.app/file-format-schema.json"


def speedscope(title: str, profiles: Iterable[Profile]) -> Iterator[str]:
    frames: dict[Name, int] = {}
    head = {"$schema": _SCHEMA, "name": title, "exporter": f"stepwatch {__version__}"}
    yield json.dumps(head).removesuffix("}") + ', "profiles": ['
    for at, (name, samples) in enumerate(profiles):
        numbered = {
            path: [frames.setdefault(each, len(frames)) for each in path]
            for path in dict.fromkeys(path for path, _ in samples)
        }
        weights = [round(seconds, 9) for _, seconds in samples]
        profile = {"type": "sampled", "name": name, "unit": "seconds", "startValue": 0}
        data = {"samples": [numbered[path] for path, _ in samples], "weights": weights}
        whole = profile | {"endValue": sum(weights)} | data
        yield ",\n" * bool(at) + json.dumps(whole, separators=(",", ":"))
    described = [
        {"name": each.text} | ({"file": each.file, "line": each.line} if each.file else {})
        for each in frames
    ]
    yield f'], "shared": {json.dumps({"frames": described})}}}\n'
