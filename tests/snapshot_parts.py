"""A simple caching allocator that writes snapshots, and knows the truth about them."""

import pickle
from dataclasses import dataclass
from pathlib import Path

from stepwatch.loading.snapshots import report_on_snapshot_file
from stepwatch.loading.sources import TraceFile

MIB = 1 << 20
EMULATED = Path(__file__).parent / "snapshots" / "emulated"
TORCH = "/env/lib/python3.11/site-packages/torch"


def frame(name, file="/project/train.py", line=7):
    return {"name": name, "filename": file, "line": line}


ENGINE = frame("torch::autograd::Engine::thread_main(...)", "??", 0)
NATIVE = frame("c10::cuda::CUDACachingAllocator::malloc(...)", "CUDACachingAllocator.cpp", 0)
MAIN = [NATIVE, frame("main")]
FORWARD = [NATIVE, frame("_call_impl", f"{TORCH}/nn/modules/module.py"), frame("main", line=8)]
BACKWARD = [NATIVE, ENGINE]
UPDATE = [NATIVE, frame("wrapper", f"{TORCH}/optim/optimizer.py"), frame("main", line=9)]
ZERO_GRAD = [NATIVE, frame("zero_grad", f"{TORCH}/optim/optimizer.py"), frame("main", line=10)]


def up_to(size, step):
    return -(-size // step) * step


@dataclass(eq=False)
class Piece:
    address: int
    size: int
    state: str = "inactive"
    requested: int = 0
    frames: list | tuple = ()


class Allocator:
    """Best fit, with torch's two pools and its rule for splitting."""

    def __init__(self, expandable=False):
        self.expandable = expandable
        self.segments = []  # each is its pool and its pieces
        self.entries, self.states = [], []  # allocated, reserved and largest free, after each
        self._next_address = 1 << 40

    def alloc(self, requested, frames=MAIN, **more):
        size = up_to(requested, 512)
        pool = "small" if size <= MIB else "large"
        free = [x for x in self._pieces(pool) if x.state == "inactive" and x.size >= size]
        piece = min(free, key=lambda x: x.size) if free else self._reserve(pool, size)
        rest = piece.size - size
        if rest > (0 if pool == "small" or self.expandable else MIB):
            pieces = self._around(piece)
            pieces.insert(pieces.index(piece) + 1, Piece(piece.address + size, rest))
            piece.size = size
        piece.state, piece.requested, piece.frames = "active_allocated", requested, frames
        self._log("alloc", piece.address, requested, frames=frames, **more)
        return piece

    def request_free(self, piece, frames=MAIN):
        piece.state = "active_pending_free"
        self._log("free_requested", piece.address, piece.requested, frames=frames)

    def complete_free(self, piece, frames=MAIN):
        piece.state, address, pieces = "inactive", piece.address, self._around(piece)
        for at in range(len(pieces) - 1, 0, -1):
            if pieces[at].state == pieces[at - 1].state == "inactive":
                pieces[at - 1].size += pieces.pop(at).size
        self._log("free_completed", address, piece.requested, frames=frames)

    def free(self, piece, frames=MAIN):
        self.request_free(piece, frames)
        self.complete_free(piece, frames)

    def empty_cache(self):
        for segment in list(self.segments):
            *others, last = pieces = segment[1]
            if last.state == "inactive" and (self.expandable or not others):
                pieces.pop()
                self.segments = [each for each in self.segments if each[1]]
                action = "segment_unmap" if self.expandable else "segment_free"
                self._log(action, last.address, last.size)

    def fail(self, size, device_free):
        self._log("oom", 0, size, device_free=device_free, frames=MAIN)
        del self.entries[-1]["addr"]

    def snapshot(self, dropped=0):
        segments = [
            {
                "device": 0,
                "address": pieces[0].address,
                "total_size": sum(x.size for x in pieces),
                "segment_type": pool,
                "is_expandable": self.expandable,
                "blocks": [
                    {"size": x.size, "state": x.state, "frames": list(x.frames)} for x in pieces
                ],
            }
            for pool, pieces in self.segments
        ]
        return {"segments": segments, "device_traces": [self.entries[dropped:]]}

    def _pieces(self, pool=None):
        return [x for its, pieces in self.segments for x in pieces if pool in (None, its)]

    def _around(self, piece):
        return next(pieces for _, pieces in self.segments if piece in pieces)

    def _reserve(self, pool, size):
        size = 2 * MIB if pool == "small" else 20 * MIB if size < 10 * MIB else up_to(size, 2 * MIB)
        pieces = next((x for its, x in self.segments if its == pool and self.expandable), None)
        if pieces is None:
            self._next_address += 1 << 36 if self.expandable else 1 << 30
            self.segments.append((pool, pieces := [Piece(self._next_address, 0)]))
        if pieces[-1].state != "inactive":
            pieces.append(Piece(pieces[-1].address + pieces[-1].size, 0))
        address = pieces[-1].address + pieces[-1].size
        pieces[-1].size += size
        self._log("segment_map" if self.expandable else "segment_alloc", address, size)
        return pieces[-1]

    def _log(self, action, address, size, **more):
        self.entries.append({"action": action, "addr": address, "size": size, **more})
        pieces = self._pieces()
        allocated = sum(x.size for x in pieces if x.state == "active_allocated")
        largest = max((x.size for x in pieces if x.state == "inactive"), default=0)
        self.states.append((allocated, sum(x.size for x in pieces), largest))


def saved(folder, snapshot, name="snapshot.pickle"):
    """The path of a file with these bytes, or with this pickled."""
    path = folder / name
    path.write_bytes(snapshot if isinstance(snapshot, bytes) else pickle.dumps(snapshot))
    return path


def report_on(path):
    return report_on_snapshot_file(TraceFile(str(path), path.stat().st_size))


def kinds_of(device):
    return {each.kind: each.size_bytes for each in device.kinds}
