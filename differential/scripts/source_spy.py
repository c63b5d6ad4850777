"""Gives iterate() a stream whose length, attributes and next item all cost something to read."""

# group: objects

import time

import stepwatch

calls = []


class Stream:
    def __iter__(self):
        try:
            for number in range(100):
                calls.append(number)
                yield number
        finally:
            calls.append("closed")

    def __len__(self):
        calls.append("len")
        return 100

    def __getattr__(self, name):
        calls.append(name)
        raise AttributeError(name)


for number in stepwatch.iterate(Stream()):
    time.sleep(0.025)
    stepwatch.step()
    if number == 39:
        break
calls.append("after the loop")
print(calls)
