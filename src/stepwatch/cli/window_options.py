"""The flags of `stepwatch run` that ask for windows of operators."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from stepwatch.api.options import check_window_settings, parse_schedule
from stepwatch.capture.schedule import NO_WARMUP
from stepwatch.store.records import WindowSettings
from stepwatch.system.stderr import say

_Command = TypeVar("_Command", bound=Callable[..., Any])

_DEFAULTS = WindowSettings()


def _cap(name: str, kind: type, text: str) -> Any:
    default = getattr(_DEFAULTS, name)
    flag = f"--{name.replace('_', '-')}"
    return click.option(
        flag, type=kind, default=default, metavar="N", help=f"{text} Default: {default:g}."
    )


_OPTIONS = (
    click.option("--operators", is_flag=True, help="Take one window of operators and kernels."),
    click.option(
        "--schedule",
        metavar="wait=5,warmup=1,active=3,repeat=2",
        help="Take windows as torch.profiler.schedule would.",
    ),
    click.option("--capture-on-slowdown", is_flag=True, help="Take a window when steps turn slow."),
    click.option(
        "--activities", metavar="cpu,cuda", help="What windows trace. Default: all in use."
    ),
    click.option(
        "--record-shapes/--no-record-shapes",
        default=None,
        help="Record operators' shapes. Default: on, except under a schedule.",
    ),
    click.option("--profile-memory", is_flag=True, help="Record allocations in windows."),
    click.option("--with-stack", is_flag=True, help="Record Python calls in windows."),
    click.option("--with-flops", is_flag=True, help="Count FLOPs in windows, from shapes."),
    click.option(
        "--peak-flops",
        type=float,
        metavar="FLOP/S",
        help="One rank's peak, such as 312e12, to give utilisation.",
    ),
    click.option("--emit-nvtx", is_flag=True, help="Give Nsight NVTX ranges in place of traces."),
    _cap("max_window_steps", int, "End a window after this many steps."),
    _cap("max_window_s", float, "End a window after this many seconds."),
    _cap("max_window_mb", float, "End a window at about this size."),
    _cap("keep_windows", int, "Of endless schedules and captures, keep the newest."),
)


def window_options(command: _Command) -> _Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def window_settings(
    operators: bool, schedule: str | None, activities: str | None, **others: Any
) -> WindowSettings:
    parsed = None if schedule is None else parse_schedule(schedule)
    if parsed and not parsed.warmup:
        say(f"warning: {NO_WARMUP}")
    return check_window_settings(
        schedule=parsed,
        operators="window" if operators else None,
        activities=None if activities is None else activities.split(","),
        **others,
    )
