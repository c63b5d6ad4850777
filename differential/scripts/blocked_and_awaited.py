"""Blocks SIGTERM and collects it with sigtimedwait, which fails if another thread takes it."""

# group: signals
# signal: SIGTERM pid

import os
import signal

from _plain import steps

sum(steps(20))
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("ready", flush=True)
sum(steps(20))
received = signal.sigtimedwait([signal.SIGTERM], 30)
print("signal", received.si_signo, "from the parent", received.si_pid == os.getppid())
print("again", signal.sigtimedwait([signal.SIGTERM], 0.4))
