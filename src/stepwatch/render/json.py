"""A report as one strict JSON object."""

import json

import msgspec


def as_json(report: msgspec.Struct) -> str:
    # ASCII only, so that it survives any encoding and no name can act on a terminal.
    text = json.dumps(msgspec.to_builtins(report), indent=2, allow_nan=False)
    return text.replace("\x7f", "\\u007f")
