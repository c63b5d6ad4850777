"""A training process's side of `stepwatch capture`. It runs in the background."""

import contextlib
import functools
import math
import os
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

from msgspec.structs import replace

from stepwatch.capture.triggers import WindowRequest
from stepwatch.record import identity
from stepwatch.store import requests
from stepwatch.store.requests import Reply
from stepwatch.system.unpatched import time

_PACE_S = 0.5  # of steps, after which a rank can say how far ahead a shared step must lie
_RECENT_POLLS = 8  # the fastest stretch among them is the pace, so that a pause does not hide it


class RequestInbox:
    """Reads the requests in the run folder, passes each on once, and writes the replies."""

    def __init__(self, folder: Path, token: str, add: Callable[[WindowRequest], None]) -> None:
        self._folder, self._token, self._add = folder, token, add
        self._progress = deque[tuple[float, int]](maxlen=_RECENT_POLLS)
        self._first_s = math.inf
        self._seen: dict[str, bool] = {}  # whether each has been accepted

    def poll(self, step: int) -> None:
        self._progress.append((now_s := time.monotonic(), step))
        self._first_s = min(self._first_s, now_s)
        found = requests.read_requests(self._folder)
        for name in self._seen.keys() - found.keys():
            # One that cannot be read just now must not be accepted again later.
            if not os.path.exists(requests.request_file(self._folder, name)):
                del self._seen[name]
        for name, request in found.items():
            if self._seen.get(name) or (
                name not in self._seen and time.time() > request.expires_at
            ):
                continue
            reply = self._position(step)
            if reply.world_size > 1 and not request.at_step and now_s - self._first_s < _PACE_S:
                continue
            if name not in self._seen or request.at_step is None:
                self._write(name, reply)
            # One rank alone has nobody to agree with.
            self._seen[name] = request.at_step is not None or reply.world_size == 1
            if self._seen[name]:
                answer = functools.partial(self._answer, name, reply)
                self._add(
                    WindowRequest("request", request.at_step or step + 1, request.steps, [answer])
                )

    def _position(self, step: int) -> Reply:
        rates = [
            (later - earlier) / (until - since)
            for (since, earlier), (until, later) in pairwise(self._progress)
            if until > since
        ]
        return Reply(*(identity.rank_and_world_size() or (0, 1)), step, max(rates, default=0.0))

    def _answer(self, name: str, reply: Reply, is_saved: bool, detail: str) -> None:
        if requests.request_file(self._folder, name).exists():
            self._write(
                name, replace(reply, state="saved" if is_saved else "failed", detail=detail)
            )

    def _write(self, name: str, reply: Reply) -> None:
        with contextlib.suppress(OSError):  # the command then says that it got no answer
            requests.write(requests.reply_file(self._folder, name, self._token), reply)
