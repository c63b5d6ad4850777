"""The clock that each script here keeps for itself, to compare a profile with.

`report` prints one line, `RESULT {json}`, with these keys:

loop_s        from the start of the first part other than "setup" to the last `mark`
seconds       disjoint parts that add up to `loop_s`, with what no part covers as "other"
within        figures that overlap those parts, such as the "prefill" within "acting"
outside_loop  what the parts took before or after the loop
calls         how often each part and figure was entered, inside the loop or not
counts        what the script counted
"""

import functools
import json
from collections import Counter, defaultdict
from time import perf_counter


class Timings:
    def __init__(self):
        self.counts = Counter()
        self.calls = Counter()
        self.within = defaultdict(float)
        self.start = self.end = None
        self._seconds = defaultdict(float)
        self._at_start = self._at_end = {}
        self._open = ["other"]
        self._since = perf_counter()

    def part(self, name):
        """A context manager for a part. A part opened inside it stops its clock."""
        return _Part(self, name)

    def figure(self, name):
        """A context manager for a figure, which takes no time away from any part."""
        return _Figure(self, name)

    def enter(self, name):
        now = self._charge()
        if self.start is None and name != "setup":
            self.start, self._at_start = now, dict(self._seconds)
        self._open.append(name)
        self.calls[name] += 1

    def leave(self):
        self._charge()
        self._open.pop()

    def mark(self):
        """An update or a request has ended. The last mark ends the loop."""
        self.end, self._at_end = self._charge(), dict(self._seconds)

    def fetching(self, loader):
        """Iterate over a loader, with the time spent waiting for it as "data"."""
        data = self.part("data")
        with data:
            batches = iter(loader)
        while True:
            with data:
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def report(self, **counts):
        seconds = {
            name: total - self._at_start.get(name, 0.0) for name, total in self._at_end.items()
        }
        outside = {
            name: total - seconds.get(name, 0.0)
            for name, total in self._seconds.items()
            if name != "other"
        }
        result = {
            "loop_s": round(self.end - self.start, 6),
            "seconds": _rounded(seconds),
            "within": _rounded(self.within),
            "outside_loop": _rounded(outside),
            "calls": self.calls,
            "counts": {**self.counts, **counts},
        }
        print("RESULT", json.dumps(result), flush=True)

    def _charge(self):
        now = perf_counter()
        self._seconds[self._open[-1]] += now - self._since
        self._since = now
        return now


class _Part:
    def __init__(self, timings, name):
        self.timings, self.name = timings, name

    def __enter__(self):
        self.timings.enter(self.name)

    def __exit__(self, *error):
        self.timings.leave()


class _Figure(_Part):
    def __enter__(self):
        self.timings.calls[self.name] += 1
        self.since = perf_counter()

    def __exit__(self, *error):
        self.timings.within[self.name] += perf_counter() - self.since


def wrap(instance, method, timer, after=None):
    """Run a method of one instance under a part or a figure, then call `after(result)`.

    The class is asked for the method at each call, so a profiler that patches the class later
    still sees the calls.
    """
    own = vars(instance).get(method)

    @functools.wraps(getattr(instance, method))
    def timed(*args, **kwargs):
        with timer:
            if own is None:
                result = getattr(type(instance), method)(instance, *args, **kwargs)
            else:
                result = own(*args, **kwargs)
        if after is not None:
            after(result)
        return result

    setattr(instance, method, timed)


def _rounded(seconds):
    return {name: round(value, 6) for name, value in seconds.items() if value > 1e-6}
