"""Marking the device's stream holds up nothing else."""

import threading
import time

import pytest
import torch

from stepwatch.record.accelerator import Accelerator

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs the emulator")


def test_a_mark_that_waits_for_room_in_the_queue_lets_other_threads_run():
    large, small = torch.empty(16384, 16384, device="cuda"), torch.empty(1, device="cuda")
    device = Accelerator.find()
    event, stream = device.new_event(), device.current_stream()
    is_marking, seen = False, []

    def watch():
        while not stream.query():
            seen.append(is_marking)
            time.sleep(0.001)

    torch.cuda.synchronize()
    for _ in range(3):  # some seconds in all
        large @ large
    watcher = threading.Thread(target=watch)
    watcher.start()
    for _ in range(1024 - 3):
        small.add_(1)
    is_marking = True
    event.record(stream)
    is_marking = False
    watcher.join()
    assert sum(seen) > 2
