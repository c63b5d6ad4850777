"""What needs a file while the process can open none is put off, and not lost or guessed."""

import contextlib
import resource

import pytest

from stepwatch.capture.request_inbox import RequestInbox
from stepwatch.record.lifecycle.frozen_stacks import FrozenStackDumper
from stepwatch.record.spans.profile_files import CallCounts, ProfileFiles
from stepwatch.store import requests
from stepwatch.store.liveness import is_alive, this_process
from stepwatch.system.limits import Limits


@contextlib.contextmanager
def no_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_process_is_still_identified():
    started_at = this_process().created_at + 0.1
    with no_descriptors():
        process = this_process(started_at)
    assert is_alive(process)


def test_limits_are_not_taken_to_be_absent():
    limits = Limits()
    with pytest.raises(OSError, match="Too many open files"), no_descriptors():
        limits.cores()


def test_a_function_profile_is_saved_later(tmp_path, capfd):
    files = ProfileFiles(tmp_path)
    files.add("work", CallCounts("work"))
    files.prepare(rank=0)
    with no_descriptors():
        files.save(final=False)
    assert files.is_unsaved and not capfd.readouterr().err
    files.save(final=True)
    assert [each.suffix for each in tmp_path.iterdir()] == [".prof"]


def test_a_function_profile_that_is_lost_at_the_end_is_warned_of(tmp_path, capfd):
    files = ProfileFiles(tmp_path)
    files.add("work", CallCounts("work"))
    files.prepare(rank=0)
    with no_descriptors():
        files.save(final=True)
    assert "can't save function profiles" in capfd.readouterr().err


def test_hangs_are_watched_for_later(tmp_path):
    path = tmp_path / "frozen"
    with contextlib.closing(FrozenStackDumper()) as last_resort:
        with no_descriptors():
            last_resort.prepare(path, b"header")
        last_resort.prepare(path, b"header")
        assert path.read_bytes() == b"header"


def test_a_request_is_taken_on_once(tmp_path):
    taken = []
    inbox = RequestInbox(tmp_path, "token", taken.append)
    request = requests.Request(steps=2, expires_at=float(2**40))
    requests.write(requests.request_file(tmp_path, "one"), request)
    inbox.poll(1)
    with no_descriptors():
        inbox.poll(2)
    inbox.poll(3)
    assert len(taken) == 1
