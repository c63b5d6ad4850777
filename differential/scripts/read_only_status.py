"""Goes on while its folder's file system turns read-only."""

# group: known
# mount: read-only
# warnings: 1
# report: complete

import os
import time

import stepwatch

for step in stepwatch.iterate(range(250)):
    if step == 100:
        print("ready", flush=True)
    while step == 150 and os.access(".", os.W_OK):
        time.sleep(0.01)
    time.sleep(0.01)
    stepwatch.step()
print("done")
