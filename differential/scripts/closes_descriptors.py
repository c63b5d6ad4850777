"""Closes every descriptor above 2, and reuses their numbers for files that only it may write to."""

# group: surroundings

import os

from _plain import steps

files = []
for number in steps(70):
    if number == 20:
        os.closerange(3, 256)
        files = [os.open(f"shard-{index}", os.O_RDWR | os.O_CREAT) for index in range(12)]
    for file in files:
        os.write(file, b"x")
print("contents", {os.pread(file, 1000, 0) for file in files})
