"""What a line spends its time in, named as its author knows it: `DataFrame.iloc`, `torch.mm`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Final, NamedTuple

from stepwatch.analysis.naming import local_name
from stepwatch.analysis.run.samples import totals_of
from stepwatch.analysis.stacks import Frame, Stack
from stepwatch.store.records import Function
from stepwatch.system.units import listed

TimedStacks = list[tuple[Stack, float]]  # with seconds

ALL: Final = 0.97  # of some samples, for a line or a call to be named without its share

_NO_PACKAGE = ("", "__main__", "__mp_main__", "builtins")
_INSIDES = ("core", "lib")  # folders whose functions the package itself gives out
_TELLING = 0.25  # of a call's samples. The rest may have stopped short of a public function
_WORTH_NAMING = 0.12  # of a finding's time, under which a call would only lengthen the sentence
_MAX_NAMED = 3  # calls, which one sentence can hold


class Call(NamedTuple):
    """A library call that the user's code makes, with the time in it."""

    name: str
    total_s: float
    package: str
    inner: str | None  # a function further in that holds most of it

    def __str__(self) -> str:
        return f"{self.name} > {self.inner}" if self.inner else self.name


def calls_in(stacks: Iterable[tuple[Stack, float]]) -> list[Call]:
    """The calls that the user's innermost frames make, the largest first."""
    sites: defaultdict[tuple[str, Function | None], TimedStacks] = defaultdict(list)
    for stack, seconds in stacks:
        if stack.own:
            entry = stack.below_own[0].function if stack.below_own else None
            sites[stack.own[-1].callee, entry].append((stack, seconds))
    named: defaultdict[str, TimedStacks] = defaultdict(list)
    # The way in and out of a call has no frame below it, and belongs to the same call.
    by_callee: dict[str, str] = {}
    for (callee, entry), timed in sorted(sites.items(), key=lambda x: -seconds_of(x[1])):
        if entry:
            name = _name_in_library(callee, entry, timed)
            by_callee.setdefault(callee, name)
            named[name] += timed
    for (callee, entry), timed in sites.items():
        if callee and not entry:
            named[by_callee.get(callee) or native_name(callee)] += timed
    calls = [_call(name, timed) for name, timed in named.items()]
    return sorted(calls, key=lambda each: -each.total_s)


def in_words(calls: Sequence[Call], total_s: float) -> str:
    """The largest calls, as in "Image.resize (60%) and torch.tensor (25%)".

    Empty if none is large.
    """
    if calls and calls[0].total_s >= ALL * total_s:
        return str(calls[0])
    large = [each for each in calls[:_MAX_NAMED] if each.total_s >= _WORTH_NAMING * total_s]
    return listed([f"{each} ({each.total_s / total_s:.0%})" for each in large])


def native_name(callee: str) -> str:
    """The name of a call into native code, which has no frames, from the script's own text."""
    package, _, name = callee.partition(".")
    if name.endswith("[]"):
        return f"{name[:-2]}[...]" if name[:-2] else "indexing"
    if name.isidentifier():
        return f"{name}()" if package in _NO_PACKAGE else f"{package}.{name}"
    return name if name.startswith(".") else f"operator {name}"


def public_name(function: Function) -> str:
    """A library's function by the name that its users import, as in `scipy.ndimage.rotate`."""
    name = local_name(function)
    if "." in name:
        return name
    *folders, module = function.file.removesuffix(".py").replace("\\", "/").split("/")
    if module[:1].isupper():  # as `Image.open`
        return f"{module}.{name}"
    # A package gives out its modules' functions, as in `scipy.ndimage.rotate`.
    below = list(takewhile(function.package.__ne__, reversed(folders)))[::-1]
    below = below + [module] * (module == "functional") if 0 < len(below) < len(folders) else []
    public = takewhile(lambda x: not x.startswith("_") and x not in _INSIDES, below)
    return ".".join([function.package, *public, name])


def is_public(function: Function) -> bool:
    if "<" in function.qualified_name:  # a decorator's wrapper, or a comprehension
        return False
    parts = function.qualified_name.split(".")
    return not any(each.startswith("_") and not each.endswith("__") for each in parts)


def seconds_of(timed: TimedStacks) -> float:
    return sum(seconds for _, seconds in timed)


def _name_in_library(callee: str, entry: Function, timed: TimedStacks) -> str:
    votes = totals_of(
        (name, seconds) for stack, seconds in timed if (name := _seen_as(callee, stack.below_own))
    )
    if sum(votes.values()) >= _TELLING * seconds_of(timed) > 0:
        return next(iter(votes))
    if timed[0][0].below_own[0].calls_a_module:
        return "Module.__call__"
    written = callee.partition(".")[2]
    return native_name(callee) if written.isidentifier() else public_name(entry)


def _seen_as(callee: str, frames: tuple[Frame, ...]) -> str | None:
    """The name that one stack gives a call, past the library's wrappers and private classes."""
    package, _, written = callee.partition(".")
    functions = [frame.function for frame in frames]
    entry = functions[0]
    named = (x for x in functions if x.name == written or local_name(x) == f"{written}.__init__")
    if called := next(filter(is_public, named), None):
        return public_name(called)
    if written.isidentifier() and package not in _NO_PACKAGE:
        return None  # an alias, or native code that calls back, as `np.array(image)` does
    if frames[0].is_dataloader:
        return f"DataLoader.{entry.name}"
    public = next((x for x in functions if x.package == entry.package and is_public(x)), None)
    if written.endswith("[]") and written[:-2] and entry.qualified_name == "__getitem__":
        return native_name(callee)  # Python 3.10 does not say whose method it is
    if public is not entry and written.endswith("[]") and written[:-2]:
        # `frame.iloc[i]` is a private indexer's method, which goes on to the frame's own.
        owners = (local_name(x).rpartition(".")[0] for x in functions if x.package == entry.package)
        owner = next((each for each in owners if each[:1].isupper()), None)
        return f"{owner}.{written[:-2]}" if owner else None
    return public_name(public) if public else None


def _call(name: str, timed: TimedStacks) -> Call:
    total_s, (largest, _) = seconds_of(timed), max(timed, key=lambda each: each[1])
    if not largest.below_own:
        return Call(name, total_s, largest.own[-1].callee.partition(".")[0], None)
    package = largest.below_own[0].function.package

    def inside(stack: Stack) -> list[Function]:
        functions = dict.fromkeys(frame.function for frame in stack.below_own)
        public = [x for x in functions if is_public(x) and not x.name.startswith("_")]
        if package == "torch":  # whose insides are for operator windows. It may call out, though
            return [each for each in public if each.package != package][:1]
        return [each for each in public if each.package == package]

    held_s = totals_of((x, seconds) for stack, seconds in timed for x in inside(stack))
    most = {function for function, seconds in held_s.items() if seconds > total_s / 2}
    path = max(([x for x in inside(stack) if x in most] for stack, _ in timed), key=len)
    is_another = path and not name.endswith(f".{path[-1].name}")
    return Call(name, total_s, package, public_name(path[-1]) if is_another else None)
