"""Folded stacks, as flamegraph.pl and its kin read them."""

from collections import Counter

from stepwatch.analysis.views.stacks import Stacks
from stepwatch.system.text import plain


def folded(stacks: Stacks) -> str:
    """A line for each stack, with its self time in microseconds."""
    names = {name for path in stacks for name in path}
    frames = {name: plain(" ".join(str(name).split())).replace(";", ",") for name in names}
    total_s = Counter[str]()
    for path, seconds in stacks.items():
        total_s.update({";".join(map(frames.__getitem__, path)): seconds})
    lines = [(stack, round(seconds * 1e6)) for stack, seconds in sorted(total_s.items())]
    return "".join(f"{stack} {microseconds}\n" for stack, microseconds in lines if microseconds)
