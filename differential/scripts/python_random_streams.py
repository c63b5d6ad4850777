"""Seeds random and NumPy before anything else, and draws from both in each step."""

# group: random

import random

import numpy

random.seed(1)
numpy.random.seed(1)

from _plain import steps

draws = [random.random() + numpy.random.rand() for _ in steps()]
print(sum(draws), random.getrandbits(64), numpy.random.randint(2**31))
