import os

import pytest

from stepwatch.system.limits import Limits

V2 = {
    "proc/self/cgroup": "0::/job/task\n",
    "sys/fs/cgroup/job/task/cpu.max": "max 100000\n",
    "sys/fs/cgroup/job/cpu.max": "50000 100000\n",
    "sys/fs/cgroup/job/task/memory.max": "max\n",
    "sys/fs/cgroup/job/memory.max": "1000\n",
    "sys/fs/cgroup/job/memory.current": "700\n",
    "sys/fs/cgroup/job/memory.stat": "anon 600\ninactive_file 100\n",
}
# In a container, the group is mounted at the top and its path leads nowhere.
V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 100\n",
}


def limits_in(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return Limits(root)


@pytest.mark.parametrize("files", [V1, V2])
def test_the_tightest_cgroup_sets_the_limits(tmp_path, files):
    limits = limits_in(tmp_path, files)
    assert (limits.cores(), limits.free_memory_bytes()) == (0.5, 400)


@pytest.mark.parametrize("files", [{}, V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n"}])
def test_with_no_quota_the_cores_are_those_of_the_affinity(tmp_path, files):
    assert limits_in(tmp_path, files).cores() == len(os.sched_getaffinity(0))
