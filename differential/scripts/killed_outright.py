"""Is killed by SIGKILL to its pid, after which none of its processes may remain."""

# group: endings
# signal: SIGKILL pid
# exit: -9

from _plain import steps

for number in steps(10_000):
    if number == 30:
        print("ready", flush=True)
