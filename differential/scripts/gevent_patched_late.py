"""Lets gevent monkey-patch in the middle of the loop, and then takes steps in greenlets."""

# group: patching

import gevent
from _plain import steps
from gevent import monkey


def shard(name):
    return name, sum(steps(20))


for number in steps(25):
    if number == 15:
        monkey.patch_all()
print([job.value for job in gevent.joinall([gevent.spawn(shard, "a")])])
print(sorted(job.value for job in gevent.joinall([gevent.spawn(shard, name) for name in "bc"])))
