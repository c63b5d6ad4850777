"""Leaves a detached uploader behind, which must go on, and must not hold up the script's end."""

# group: processes

import os
import time

from _plain import steps

print("total", sum(steps(30)), flush=True)
script_ended, script_alive = os.pipe()
if os.fork() == 0:
    os.setsid()
    os.close(script_alive)
    os.read(script_ended, 1)
    time.sleep(0.5)
    print("uploaded", flush=True)
    os._exit(0)
