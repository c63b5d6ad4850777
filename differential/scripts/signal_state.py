"""Reads every handler, timer and the wakeup descriptor, as libraries do before they set one."""

# group: signals

import signal

from _plain import steps

sum(steps(30))
for number in sorted(signal.valid_signals()):
    if (handler := signal.getsignal(number)) != signal.SIG_DFL:
        print(int(number), repr(handler))
timers = signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF
print("timers", [signal.getitimer(timer) for timer in timers])
print("mask", signal.pthread_sigmask(signal.SIG_BLOCK, []), "wakeup", signal.set_wakeup_fd(-1))
