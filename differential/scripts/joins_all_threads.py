"""Ends by joining every thread that threading lists, and relies on the threads' default names."""

# group: threads

import threading
import time

from _plain import steps

for number in steps():
    if number % 20 == 5:
        saver = threading.Thread(target=time.sleep, args=[0.3])
        saver.start()
        print(saver.name)
for thread in threading.enumerate():
    if thread is not threading.current_thread():
        thread.join()
print("left", threading.active_count())
