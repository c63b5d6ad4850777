"""Makes Thread.start() run its target at once, as tests of background savers do."""

# group: patching

import threading
from unittest import mock

saved = []
with mock.patch.object(threading.Thread, "start", threading.Thread.run):
    from _plain import steps

    for number in steps():
        if number % 10 == 0:
            threading.Thread(target=saved.append, args=[number]).start()
print("saved", saved)
