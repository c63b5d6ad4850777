"""What a stack in a snapshot shows: the user's line, and the part of training that was running."""

import enum
import re
from typing import NamedTuple

from stepwatch.analysis.schema.parts import Where
from stepwatch.analysis.stacks import COMPREHENSIONS
from stepwatch.snapshots.frames import FrameReader, StoredFrame


class Doing(enum.Enum):
    """What the code that allocated or freed a block was doing."""

    NO_STACK = enum.auto()
    MAKING_WEIGHTS = enum.auto()
    CONSTRUCTING = enum.auto()  # or loading some object, whose tensors may be parameters or not
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    MAKING_STATE = enum.auto()
    UPDATING = enum.auto()  # an optimizer's step, which makes both state and temporaries
    CLOSURE = enum.auto()  # the code that an optimizer's step calls to get the loss
    ZEROING = enum.auto()
    BUFFERING = enum.auto()  # cuBLAS's workspaces, the buffers of DDP and FSDP, and a loss's 1
    SOMETHING_ELSE = enum.auto()


# Patterns for "file:function". The innermost frame that fits a row decides, by its first row.
_PYTHON_ROWS = (
    (Doing.ZEROING, r":zero_grad$"),
    (Doing.MAKING_WEIGHTS, r"(^|/)torch/nn/modules/(module\.py:_apply|\w+\.py:__init__)$"),
    (Doing.MAKING_WEIGHTS, r"(^|/)torch/nn/parameter\.py:(__deepcopy__|materialize)$"),
    (Doing.MAKING_STATE, r"(^|/)torch/optim/\w+\.py:(_init_group|__init__|load_state_dict)$"),
    (Doing.UPDATING, r"(^|/)torch/optim/optimizer\.py:wrapper$"),
    (Doing.CLOSURE, r":\w*closure$"),
    (Doing.BUFFERING, r"(^|/)torch/(distributed/(fsdp|algorithms)/|nn/parallel/)"),
    (Doing.BUFFERING, r"(^|/)torch/autograd/__init__\.py:_make_grads$"),
    (Doing.BACKWARD, r"(^|/)torch/(autograd/\w+|utils/checkpoint)\.py:(\w*backward|unpack_hook)$"),
    (Doing.FORWARD, r"(^|/)torch/nn/modules/module\.py:_call_impl$|:forward$"),
)
_NATIVE_ROWS = (
    (Doing.BUFFERING, r"at::cuda::\w*(BlasHandle|Workspace)|c10d::Reducer::initialize_buckets"),
    (Doing.BACKWARD, r"torch::autograd::Engine::"),
)
_FUNCTIONAL = re.compile(r"(^|/)torch/nn/functional\.py$")
_LOADING = re.compile(
    r"torch.serialization\.py$|safetensors|accelerate.utils.modeling\.py$"
    r"|(transformers|diffusers\Wmodels).(core_model_loading|modeling_utils)\.py$"
)
_PYTHON_FILE = re.compile(r"\.(pyw?|ipynb)$|^<(?!artificial|invalid|unknown)")
_LIBRARY_FILE = re.compile(
    r"(site|dist)-packages/|torchinductor|[lL]ib/python\d|^<(frozen|eval|string)"
    r"|(^|/)torch/(nn|optim|autograd|cuda|amp|utils|distributed|fx|_\w+)[/.]"  # built from source
    r"|(^|/)c[a-z2-7]{51}\.py$|/stepwatch/(instrument|record|capture|launch|cli|api)/"
)


class _FrameFacts(NamedTuple):
    """What one frame shows."""

    where: Where | None  # None for a frame in C++
    is_own: bool
    doing: Doing | None


class Origin(NamedTuple):
    """What a whole stack shows."""

    where: Where | None  # the user's innermost line, or a library's if they have none
    doing: Doing
    in_backward: bool  # also for a forward pass that is run again there
    has_native_frames: bool


Origins = FrameReader[_FrameFacts, Origin]


def origin_reader() -> Origins:
    return FrameReader(_facts_of, _origin_of)


def _facts_of(frame: StoredFrame) -> _FrameFacts:
    function, file = frame.function, frame.file.replace("\\", "/")
    if not _is_python(function, file, frame.line):
        return _FrameFacts(None, False, _first_fit(_NATIVE_ROWS, function))
    is_own = not (_LIBRARY_FILE.search(file) or function in COMPREHENSIONS)
    return _FrameFacts(Where(*frame), is_own, _first_fit(_PYTHON_ROWS, f"{file}:{function}"))


def _is_python(function: str, file: str, line: int) -> bool:
    if _PYTHON_FILE.search(file):
        return True
    # A script may have no suffix, but nor have C++'s headers, whose functions have longer names.
    name = file.rpartition("/")[2]
    is_script = bool(re.fullmatch(r"[\w-]+", name))
    return is_script and line > 0 and (function.isidentifier() or function == "<module>")


def _first_fit(rows: tuple[tuple[Doing, str], ...], text: str) -> Doing | None:
    return next((doing for doing, pattern in rows if re.search(pattern, text)), None)


def _origin_of(frames: list[_FrameFacts]) -> Origin:
    python = [x.where for x in frames if x.where]
    own = (x.where for x in frames if x.is_own)
    doings = [x.doing for x in frames if x.doing]
    if doings and doings[0] != Doing.CLOSURE:
        doing = doings[0]
    elif python and _FUNCTIONAL.search(python[0].file.replace("\\", "/")):
        doing = Doing.FORWARD  # such as a loss, which is often computed outside any module
    elif any(x.function == "__init__" or _LOADING.search(x.file) for x in python):
        doing = Doing.CONSTRUCTING
    else:
        doing = Doing.SOMETHING_ELSE if frames else Doing.NO_STACK
    where = next(own, python[0] if python else None)
    return Origin(where, doing, Doing.BACKWARD in doings, len(python) < len(frames))
