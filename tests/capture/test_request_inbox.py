"""A rank's answer to `stepwatch capture`."""

import time
from types import SimpleNamespace

import pytest

from stepwatch.capture import request_inbox
from stepwatch.store import requests


def test_a_rank_answers_only_once_it_knows_its_pace(tmp_path, monkeypatch):
    """With no pace, the agreed step would have passed before the ranks read it."""
    clock = SimpleNamespace(time=time.time, monotonic=iter([0.0, 0.8]).__next__)
    monkeypatch.setattr(request_inbox, "time", clock)
    monkeypatch.setattr(request_inbox.identity, "rank_and_world_size", lambda: (0, 2))
    requests.write(requests.request_file(tmp_path, "a"), requests.Request(4, time.time() + 60))
    rank = request_inbox.RequestInbox(tmp_path, "rank", [].append)
    rank.poll(12)
    assert requests.read_replies(tmp_path, "a") == []
    rank.poll(28)
    [reply] = requests.read_replies(tmp_path, "a")
    assert (reply.step, reply.steps_per_s) == (28, pytest.approx(20))
