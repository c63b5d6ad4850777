"""Makes its own process group, to kill its workers later, and then reads the terminal."""

# group: known
# keys: yes\n

import os

os.setpgrp()
print("ready", flush=True)
print("answer:", input("resume? "))
