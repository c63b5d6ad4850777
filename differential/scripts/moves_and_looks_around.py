"""Changes its folder, umask and environment, and checks argv, sys.path and what it has imported."""

# group: surroundings

import os
import sys

from _plain import steps

print(__name__, __spec__, sys.argv == [__file__], sys.path[0] == os.path.dirname(__file__))
os.mkdir("outputs")
os.chdir("outputs")
os.umask(0o077)
os.environ.clear()
sum(steps())
print("files", os.listdir(), "umask", oct(os.umask(0)), "environment", dict(os.environ))
# Importing one of these would fix its settings before the script could choose them.
print("imported", sorted({"matplotlib", "numpy", "torch"} & set(sys.modules)), sys.flags)
