"""Logs everything, makes warnings errors and captures its streams, so any stray message shows."""

# group: patching

import contextlib
import io
import logging
import warnings

logging.basicConfig(level=logging.DEBUG, format="%(name)s %(message)s")
warnings.simplefilter("error")

from _plain import steps

with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
    for number in steps():
        print(number, end=" ")
logging.info("captured %s", out.getvalue())
print("handlers", len(logging.root.handlers), "first filter", warnings.filters[0][0])
