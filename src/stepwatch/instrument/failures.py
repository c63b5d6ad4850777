"""Describes the exception that ends a process, without running any code of its class."""

import os
import re
import sys
from collections.abc import Iterator
from types import FrameType

from msgspec.structs import replace

from stepwatch.instrument.exception_text import (
    context_of,
    is_context_suppressed,
    text_of,
    traceback_of,
    with_its_causes,
)
from stepwatch.instrument.torch.memory.watch import MemoryWatch
from stepwatch.record.memory import references
from stepwatch.record.memory.frames import callers, not_running_elsewhere, package_of_frame
from stepwatch.record.memory.host import HostMemory, OomKillCounter, host_limit
from stepwatch.record.memory.workers import SHARED_FOLDER
from stepwatch.record.native.core import core
from stepwatch.record.places import place_in
from stepwatch.record.sampling.code_facts import package_of_file
from stepwatch.store.memory_records import (
    Exhaustion,
    FatalError,
    MemoryLevel,
    MemoryLimit,
    Shortage,
)
from stepwatch.store.model_records import SourceLine
from stepwatch.store.records import storable
from stepwatch.system.secrets import mask_message

_LONGEST_MESSAGE = 1000  # characters
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40, "PiB": 2**50}
_SIZE = rf"(\d+\.?\d*) ({'|'.join(_UNITS)})"
_REQUEST, _TOTAL = rf"(?i:(?:tried|unable) to allocate) {_SIZE}", f"total capacity of {_SIZE}"
_FREE, _ALLOWED = f"{_SIZE} is free", f"{_SIZE} allowed"
_ALLOCATED, _SLACK = f"{_SIZE} is allocated by PyTorch", f"{_SIZE} is reserved by PyTorch but"
_SHORTAGES: dict[Shortage, re.Pattern[str]] = {
    "shared memory": re.compile(
        r"(torch_\w+>|shared memory\(shm\)).*No space left on device"
        r"|Bus error. It is possible that dataloader's workers are out of shared memory"
    ),
    # Whichever of these comes first, as the loop reads from a worker that has gone.
    "killed worker": re.compile(
        r"DataLoader worker \(pid.*(is killed by signal: Killed|exited unexpectedly$)"
        r"|^(Connection(Reset|Refused)|EOF|FileNotFound)Error: .* in a worker's handover$",
        re.MULTILINE,
    ),
    "device": re.compile(
        r"(CUDA|HIP|XPU|MPS backend) out of memory(\. Tried to allocate| \(MPS)"
        r"|(CUDA|HIP) error: out of memory|CU(BLAS|DNN)_STATUS_ALLOC_FAILED"
    ),
    "host": re.compile(
        r"^(RuntimeError: )?(Caught )?\w*MemoryError\b|DefaultCPUAllocator: (can't|not enough)"
        r"|std::bad_alloc|\[Errno \d+\] Cannot allocate memory|mmap .*Cannot allocate memory",
        re.MULTILINE,
    ),
}
_FROM_OTHERS = re.compile(
    r"^(Dist(Backend|Network|Store)?Error|ChildFailedError|Process(Raised|Exited)Exception)"
    r"|gloo/transport|Connection closed by (remote )?peer|NCCL communicator was aborted"
)
_PASSED_ON = re.compile(
    r"Caught (\w+) in (DataLoader worker process|replica|pin memory thread) \d+"
)
_IN_A_TRACEBACK = re.compile(r'File "(.+)", line (\d+), in (\S+)')
# The innermost of these on the traceback gives the phase: the ends of a file and a function's name.
_PHASES = re.compile(
    r"(?P<data>torch/utils/data/dataloader.py:.*|/fetchers.py:__next__)"
    r"|(?P<backward>torch/autograd/graph.py:_engine_run_backward)"
    r"|(?P<checkpoint>torch/serialization.py:save|:_?save_(checkpoint|pretrained|file))"
    r"|(?P<compile>torch/_dynamo/convert_frame.py:.*)"
    r"|(?P<sync>torch/distributed/c10d_logger.py:wrapper)"
    r"|(?P<optimizer>torch/optim/\w+.py:(step|wrapper))"
    r"|(?P<forward>torch/nn/modules/module.py:_call_impl|strategy.py:training_step)"
    r"|(?P<hooks>/call.py:_call_callback_hooks|/trainer_callback.py:call_event)"
)
_AROUND_PHASES = re.compile(
    r"(?P<validation>/loops/evaluation_loop.py:run|transformers/trainer.py:evaluation_loop)"
    r"|(?P<rollout>transformers/generation/utils.py:generate)"
)
_BUILDING = re.compile(r"torch/nn/modules/\w+.py:(__init__|_apply)$")
_HANDOVER = "multiprocessing/reductions.py:rebuild_storage"


def describe(
    error: BaseException, watch: MemoryWatch | None, kills: OomKillCounter, released_bytes: int
) -> FatalError:
    """`sys.exit()` in the handler of another exception stands for that one.

    `released_bytes` is the address space that we have given back since the error.
    """
    if issubclass(type(error), SystemExit) and issubclass(type(context_of(error)), Exception):
        error = context_of(error)
    links = list(_links(error))
    frames = [*callers(links[0][0].f_back if links else None), *(frame for frame, _ in links)]
    names = [
        f"{x.f_code.co_filename.replace(os.sep, '/')}:{x.f_code.co_name}"
        for x in frames
        if package_of_frame(x)
    ]
    text = text_of(error)
    whole = "\n".join(
        f"{references.name_of(type(x))}: {text_of(x)}" for x in with_its_causes(error)
    )
    whole += " in a worker's handover" * any(_HANDOVER in each for each in names)
    shortage = next((name for name, sign in _SHORTAGES.items() if sign.search(whole)), None)
    own = [place_in(frame.f_code, line) for frame, line in links if not package_of_frame(frame)]
    has_begun = watch and (watch.step or _phase(names) in ("data", "forward", "backward"))
    return FatalError(
        time_ns=core.now_ns(),
        step=watch.step if watch and (has_begun or watch.has_trained) else None,
        type=storable(references.name_of(type(error))),
        message=storable(
            mask_message(_brief(text) + _while_handling(error), os.environ)[:_LONGEST_MESSAGE]
        ),
        phase=_phase(names),
        place=_place_in_text(text) or next(reversed(own), None),
        is_from_others=bool(_FROM_OTHERS.search(whole)),
        exhaustion=shortage
        and _exhaustion(shortage, whole, frames, names, watch, kills, released_bytes),
    )


def _links(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    link = traceback_of(error)
    while link:
        if package_of_frame(link.tb_frame) != "stepwatch":
            yield link.tb_frame, link.tb_lineno
        link = link.tb_next


def _while_handling(error: BaseException) -> str:
    """An error in a `finally` block hides the one that ended the loop."""
    if (first := context_of(error)) is None or any(x is first for x in with_its_causes(error)):
        return ""
    if is_context_suppressed(error):
        return ""
    return f"\nThat was while handling {references.name_of(type(first))}: {_brief(text_of(first))}"


def _brief(text: str) -> str:
    """Without a worker's traceback, or torch's own in C++."""
    if passed_on := _PASSED_ON.match(text):
        _, has_a_message, message = text.rpartition(f"{passed_on[1]}: ")
        origin = passed_on[0].partition(" in ")[2]
        return f"In {origin}: {message if has_a_message else passed_on[1]}".strip()
    return text.partition("\nException raised from")[0].strip()


def _place_in_text(text: str) -> SourceLine | None:
    places = _IN_A_TRACEBACK.findall(text) if _PASSED_ON.match(text) else []
    own = [each for each in places if not package_of_file(each[0], {})]
    return SourceLine(storable(own[-1][2]), storable(own[-1][0]), int(own[-1][1])) if own else None


def _phase(names: list[str]) -> str:
    for pattern in (_AROUND_PHASES, _PHASES):
        for name in reversed(names):
            if (found := pattern.search(name)) and found.end() == len(name):
                return found.lastgroup or ""
    return ""


def _exhaustion(
    shortage: Shortage,
    text: str,
    frames: list[FrameType],
    names: list[str],
    watch: MemoryWatch | None,
    kills: OomKillCounter,
    released_bytes: int,
) -> Exhaustion:
    host = HostMemory.read()
    level = watch.level_now() if watch else MemoryLevel(core.now_ns(), 0, host.held, 0, True)
    before = {x: getattr(host, x) + released_bytes for x in ("address_space", "data")}
    limit: MemoryLimit | None = host_limit(host._replace(**before))
    slack = _size_in(_SLACK, text) or 0
    if shortage == "device":
        # torch's message tells how things stood before the error freed anything.
        level = replace(level, device_bytes=_size_in(_ALLOCATED, text) or level.device_bytes)
        total, free, allowed = (_size_in(each, text) for each in (_TOTAL, _FREE, _ALLOWED))
        limit = MemoryLimit("device", total, free or 0) if total else None
        if limit and allowed and (left := allowed - level.device_bytes - slack) < limit.free_bytes:
            limit = MemoryLimit("device fraction", allowed, max(0, left))
    elif shortage == "shared memory" and sys.platform == "linux":
        folder = os.statvfs(SHARED_FOLDER)
        limit = MemoryLimit(
            "shared", *(x * folder.f_frsize for x in (folder.f_blocks, folder.f_bavail))
        )
    if watch:
        watch.on_exhaustion(not_running_elsewhere(frames), level)
    return Exhaustion(
        shortage=shortage,
        requested_bytes=_size_in(_REQUEST, text),
        limit=limit,
        level=level,
        device_slack_bytes=slack,
        oom_kills=kills.read(),
        is_in_model=any(map(_BUILDING.search, names)),
    )


def _size_in(pattern: str, text: str) -> int | None:
    found = re.search(pattern, text)
    return round(float(found[1]) * _UNITS[found[2]]) if found else None
