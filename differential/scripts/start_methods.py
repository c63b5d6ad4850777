"""Runs trials in processes of each start method, one of which dies, and reads their exit codes."""

# group: processes

import multiprocessing
import os
import signal

from _plain import steps


def trial(results, dies):
    results.send(sum(steps(8)))
    if dies:
        os.kill(os.getpid(), signal.SIGTERM)
        results.send("survived")


if __name__ == "__main__":
    for method in ("fork", "spawn", "forkserver"):
        context = multiprocessing.get_context(method)
        ours, theirs = context.Pipe()
        process = context.Process(target=trial, args=[theirs, method != "spawn"])
        process.start()
        process.join()
        print(process.name, ours.recv(), "more", ours.poll(), "exit code", process.exitcode)
