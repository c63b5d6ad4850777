"""A loop without torch. It lasts a second, so that the profiler's background work happens in it."""

import time

import stepwatch


def steps(count=50, pause_s=0.02):
    for number in stepwatch.iterate(range(count)):
        yield number
        time.sleep(pause_s)
        stepwatch.step()
