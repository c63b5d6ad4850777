"""Fills the page's template, and puts the styles, scripts and data into it."""

import base64
import hashlib
import os
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
import msgspec
from markupsafe import Markup

from stepwatch.analysis.schema.parts import WAITING, Failure
from stepwatch.analysis.schema.trace import Device
from stepwatch.analysis.views.view import View
from stepwatch.render.colours import NO_PHASE, PHASE_COLOURS, ink_on
from stepwatch.render.columns import fitted
from stepwatch.render.page.source import SourceExcerpt
from stepwatch.render.page.tables import Table
from stepwatch.render.phases import PhaseTable
from stepwatch.render.wording import advice_of, cause_of, device_parts
from stepwatch.system.package import __version__
from stepwatch.system.text import plain
from stepwatch.system.units import duration, percent

_SCRIPTS = ("dom", "plot", "flame", "timeline", "steps", "heat", "usage", "tables", "main")
_MAX_TEXT = 400  # characters of a name in a chart, so that a generated one can't bloat the page

Figure = tuple[str, str, str]  # title, value and remark


class Part(NamedTuple):
    """One section of a page: a stage of a run, or some traces."""

    title: str
    verdict: str
    findings: list[Any]  # each with its source
    figures: list[Figure]
    phases: PhaseTable
    tables: list[Table]
    device: Device | None
    notes: list[str]
    view: View
    bound: str | None = None
    trainings: Table | None = None
    is_about_memory: bool = False  # so that its charts come first
    failure: tuple[Failure, str, SourceExcerpt | None] | None = None  # with its place in words


def document(title: str, status: str, parts: list[Part]) -> str:
    own = "\n".join(_read(f"assets/{name}.js") for name in _SCRIPTS)
    licence = _read("vendor/uPlot.LICENSE")
    script = f"/* uPlot\n{licence}*/\n{_read('vendor/uPlot.iife.min.js')}\n(() => {{\n{own}}})();"
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: _read(f"templates/{name}")),
        autoescape=True,
        finalize=lambda value: plain(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # each template is used once
    )
    environment.globals["WAITING"] = WAITING
    environment.filters |= {
        "advice": advice_of,
        "basename": os.path.basename,
        "cause": cause_of,
        "device_parts": device_parts,
        "duration": duration,
        "percent": percent,
    }
    return environment.get_template("page.html").render(
        title=title,
        status=status,
        parts=parts,
        version=__version__,
        style=Markup(_read("vendor/uPlot.min.css") + _colours() + _read("assets/page.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=Markup(_as_data([msgspec.structs.replace(x.view, settings={}) for x in parts])),
    )


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _colours() -> str:
    rules = (f".is-{x}{{--c:{colour};--ink:{ink_on(x)}}}" for x, colour in PHASE_COLOURS.items())
    variables = "".join(f"--{name}:{colour};" for name, colour in PHASE_COLOURS.items())
    return f":root{{{variables}--c:{NO_PHASE};--ink:#000}}{''.join(rules)}\n"


def _as_data(views: list[View]) -> str:
    """The views as JSON with no `<`, so that nothing in it can end its element."""
    built = msgspec.to_builtins(views, builtin_types=[bytes])
    return msgspec.json.encode(_as_plain(built)).decode().replace("<", "\\u003c")


def _as_plain(value: Any) -> Any:
    if isinstance(value, str):
        return fitted(plain(value), _MAX_TEXT)
    if isinstance(value, dict):
        return {key: _as_plain(each) for key, each in value.items()}
    is_of_numbers = isinstance(value, list) and value and isinstance(value[0], int | float)
    if isinstance(value, list | tuple) and not is_of_numbers:
        return list(map(_as_plain, value))
    return value
