"""Cells of tables: each column's title and format, and text cut or padded to a width."""

from collections.abc import Callable
from typing import Any, Final

from rich.cells import cell_len

from stepwatch.system.units import count, duration, figure, flop_count, percent, size


def _signed_size(byte_count: float) -> str:
    return "-" * (byte_count < 0) + size(abs(byte_count))


COLUMNS: Final[dict[str, tuple[str, Callable[[Any], str]]]] = {
    "calls": ("Calls", count),
    "total_s": ("Total", duration),
    "self_s": ("Self", duration),
    "host_s": ("Host", duration),
    "device_s": ("Device", duration),
    "self_device_s": ("Self dev.", duration),
    "memory_bytes": ("Memory", _signed_size),
    "self_memory_bytes": ("Self mem.", _signed_size),
    "device_memory_bytes": ("Dev. mem.", _signed_size),
    "self_device_memory_bytes": ("Self dev. mem.", _signed_size),
    "flops": ("FLOPs", flop_count),
    "flops_per_s": ("FLOP/s", flop_count),
    "flops_per_byte": ("FLOP/B", figure),
    "roof_share": ("Of roof", "{:.0%}".format),
    "forward_s": ("Forward", duration),
    "backward_s": ("Backward", duration),
    "forward_device_s": ("Forward", duration),
    "backward_device_s": ("Backward", duration),
    "size_bytes": ("Size", size),
    "bytes_per_s": ("Bandwidth", lambda rate: f"{size(rate)}/s"),
    "median_s": ("Median", duration),
    "p95_s": ("p95", duration),
    "max_s": ("Max", duration),
    "share": ("Share", percent),
    "blocked_share": ("Blocked", "{:.0%}".format),
    "transfer_s": ("Transfer", duration),
    "waiting_s": ("Waiting", duration),
    "delay_s": ("Others waited", duration),
    "times_last": ("Came last", count),
    "steps": ("Steps", count),
    "loop_s": ("Loop", duration),
    "setup_s": ("Set-up", duration),
    "parameters": ("Parameters", count),
    "samples_per_s": ("Samples/s", figure),
}


def cell(row: Any, key: str) -> str:
    value = getattr(row, key)
    return "-" if value is None else COLUMNS[key][1](value)


def fitted(text: str, width: int) -> str:
    """Text that fits a width in a terminal.

    It is cut in the middle, as names differ at the ends.
    """
    if cell_len(text) <= width:
        return text
    head, tail = text[: width // 2], text[-(width // 2) :]
    while (head or tail) and cell_len(head) + 3 + cell_len(tail) > width:
        head, tail = (head[:-1], tail) if len(head) > len(tail) else (head, tail[1:])
    return f"{head}...{tail}"


def padded(text: str, width: int) -> str:
    text = fitted(text, width)
    return text + " " * (width - cell_len(text))


def time_cell(seconds: float | None) -> str:
    return "-" if seconds is None else duration(seconds)
