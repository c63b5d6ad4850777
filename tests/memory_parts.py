"""Small limits on memory for one command, so that it can die without harm to the machine."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import pytest
import torch

MB = 1_000_000
SHOWS_SAVED_TENSORS = hasattr(torch._C._autograd.SavedTensor, "data")  # from torch 2.6

# The address space is capped at what the process has, and so many megabytes more.
CAP = """
import resource, psutil
def cap(megabytes):
    size = psutil.Process().memory_info().vms + megabytes * 1_000_000
    resource.setrlimit(resource.RLIMIT_AS, (size, resource.getrlimit(resource.RLIMIT_AS)[1]))
"""


def _own_cgroups():
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "memory":
            yield Path("/sys/fs/cgroup/memory" + path), "memory.limit_in_bytes"
        elif not controllers:
            yield Path("/sys/fs/cgroup" + path), "memory.max"


@contextlib.contextmanager
def in_a_cgroup(megabytes):
    """The start of a command that runs in a new group below ours, and so within our limits too."""
    for parent, limit_file in _own_cgroups():
        group = parent / f"stepwatch-test-{os.urandom(4).hex()}"
        if not (parent / "cgroup.procs").exists():
            continue
        with contextlib.suppress(OSError):
            group.mkdir()
        if (group / limit_file).exists():
            break
        with contextlib.suppress(OSError):
            group.rmdir()
    else:
        pytest.skip("needs a memory cgroup that may have children")
    try:
        (group / limit_file).write_text(str(megabytes * MB))
        for name, value in (("memory.swappiness", "0"), ("memory.swap.max", "0")):
            if (group / name).exists():
                (group / name).write_text(value)
        yield "sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "sh"
    finally:
        deadline = time.monotonic() + 30  # for the last of its processes to go
        while group.exists() and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                group.rmdir()
            time.sleep(0.05)


def with_shared_memory(megabytes):
    """The start of a command that has a /dev/shm of its own."""
    mount = f'mount -t tmpfs -o size={megabytes * MB} tmpfs /dev/shm && exec "$@"'
    start = "unshare", "--mount", "sh", "-c", mount, "sh"
    if subprocess.run(["env", *start, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    return start


def line_of(path, mark):
    lines = Path(path).read_text().splitlines()
    return next(number for number, text in enumerate(lines, 1) if mark in text)
