"""Signals the batch shell that started it, to ask for a requeue."""

# group: known
# trap: USR1

import os
import signal
import time

os.kill(os.getppid(), signal.SIGUSR1)
time.sleep(0.5)
print("done")
