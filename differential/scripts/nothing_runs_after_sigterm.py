"""Terminates a trainer and then asks its thread to publish, which a dead process cannot do."""

# group: signals
# limit: a thread that wakes as the signal comes runs until it is stopped, a moment later

import multiprocessing
import threading

from _plain import steps


def publisher(line):
    line.send(f"published {line.recv()}")


def trainer(line):
    threading.Thread(target=publisher, args=[line]).start()
    for number in steps(10_000):
        if number == 15:
            line.send("training")


context = multiprocessing.get_context("fork")
for _ in range(3):
    ours, theirs = context.Pipe()
    process = context.Process(target=trainer, args=[theirs])
    process.start()
    ours.recv()
    process.terminate()
    ours.send("a half-written checkpoint")
    process.join()
    print("exit code", process.exitcode, ours.recv() if ours.poll() else "nothing published")
