"""Starts programs that report the descriptors and signal state that they inherit."""

# group: processes
# needs: grep ls

import os
import subprocess
import sys

from _plain import steps

for number in steps():
    if number % 20 == 5:
        subprocess.run(["ls", "/proc/self/fd"], close_fds=False, check=True)
        os.system("grep -E '^(SigBlk|SigIgn|Umask|Cpus_allowed):' /proc/self/status")
# A tool that parses a child's output needs nothing added to it.
child = subprocess.run([sys.executable, "-c", "import stepwatch; print(1)"], capture_output=True)
print(child.stdout, child.stderr)
