"""Dies of a chained exception from its data source, which its own excepthook reports."""

# group: endings
# exit: 1

import sys
import time
import traceback

import stepwatch


def read():
    yield from range(30)
    try:
        {}["label"]
    except KeyError as error:
        raise ValueError("bad record") from error


def report(kind, error, trace):
    frames = [frame.name for frame in traceback.extract_tb(trace) if frame.filename == __file__]
    print(repr(error), "from", repr(error.__cause__), frames, file=sys.stderr)


for number in stepwatch.iterate(read()):
    if number == 10:
        print("the default hook was set", sys.excepthook is sys.__excepthook__)
        sys.excepthook = report
    time.sleep(0.02)
    stepwatch.step()
