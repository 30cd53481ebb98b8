import os

import pytest

from outlast.common import machine

pytestmark = pytest.mark.linux

MIB = 1 << 20
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/app",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000",
    "sys/fs/cgroup/pod/memory.max": 500 * MIB,
    "sys/fs/cgroup/pod/memory.current": 300 * MIB,
    "sys/fs/cgroup/pod/memory.stat": f"anon 1\nactive_file {10 * MIB}\ninactive_file {40 * MIB}",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/app/memory.max": "max",
    "sys/fs/cgroup/pod/app/memory.events": "oom 9\noom_kill 3",
}
VERSION_1 = {  # in a container, which sees the host's path and has its own group at the root
    "proc/self/cgroup": "4:memory:/docker/x\n2:cpu,cpuacct:/docker/x",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 50000,
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 500 * MIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 300 * MIB,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {50 * MIB}",
    "sys/fs/cgroup/memory/memory.oom_control": "under_oom 0\noom_kill 3",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_limits_come_from_the_cgroup(tmp_path, files):
    for name, content in (files | {"proc/vmstat": "oom_kill 77"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert machine.usable_cores(tmp_path) == 1
    assert machine.available_memory_bytes(tmp_path) == 250 * MIB
    assert machine.oom_kill_count(tmp_path) == 3


@pytest.fixture
def two_sockets(tmp_path):
    """Each has four cores, and CPU n + 8 is the second thread of core n."""
    for cpu in range(16):
        (topology := tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
        (node := tmp_path / f"sys/devices/system/node/node{cpu % 8 // 4}").mkdir(parents=True, exist_ok=True)
        (node / f"cpu{cpu}").touch()
        (node / "cpulist").touch()
    return tmp_path


@pytest.mark.parametrize(
    ("allowed", "cores", "nodes"),
    [({0, 1, 8, 9}, 2, [{0, 1, 8, 9}]), ({2, 3, 4, 12}, 3, [{2, 3}, {4, 12}])],
)
def test_cores_and_nodes_are_those_within_the_affinity_mask(two_sockets, monkeypatch, allowed, cores, nodes):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: allowed)
    assert (machine.usable_cores(two_sockets), machine.numa_nodes(two_sockets)) == (cores, nodes)
