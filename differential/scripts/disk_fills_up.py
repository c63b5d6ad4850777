"""Goes on while its disk is full, and handles the error that its own checkpoint gets."""

# group: surroundings
# mount: full
# warnings: 1

import errno
import shutil
from pathlib import Path

from _plain import steps

for number in steps(10_000):
    if number == 20:
        print("ready", flush=True)
    if not shutil.disk_usage(".").free:
        break
# Enough steps to outgrow the last page of any file that is being appended to.
sum(steps(1500, pause_s=0.001))
try:
    Path("checkpoint").write_bytes(bytes(100_000))
except OSError as error:
    print(errno.errorcode[error.errno])
