"""Reads its samples from a pipe one byte at a time, and leaves the rest to a child."""

# group: surroundings
# stdin: the quick brown fox jumps over the lazy dog, and the rest\n
# needs: cat

import os
import subprocess

from _plain import steps

print(b"".join(os.read(0, 1) for _ in steps(43)), flush=True)
subprocess.run(["cat"], check=True)
