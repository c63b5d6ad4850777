"""Cleans up by sending SIGTERM to the group whose id is its pid, while it ignores that itself."""

# group: surroundings
# needs: sleep

import os
import signal
import subprocess

from _plain import steps

tensorboard = subprocess.Popen(["sleep", "60"])
sum(steps(25))
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.killpg(os.getpid(), signal.SIGTERM)
print("the child's status", tensorboard.wait(), "further steps", len(list(steps(25))))
