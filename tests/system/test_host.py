"""Cores and memory, read from made-up /proc and /sys trees."""

import pytest

from shoal.system.cores import divide_cores, find_cores
from shoal.system.memory import available_memory

pytestmark = pytest.mark.linux


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def two_sockets(root, files=None):
    """Two NUMA nodes of four cores. CPU n + 8 is the second thread of core n."""
    system = "sys/devices/system"
    nodes = {
        f"{system}/node/node0/cpulist": "0-3,8-11",
        f"{system}/node/node1/cpulist": "4-7,12-15",
    }
    siblings = {
        f"{system}/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}"
        for cpu in range(16)
    }
    return tree(root, nodes | siblings | (files or {}))


def divide(root, ranks, threads=None, allowed=range(16)):
    shares = divide_cores(find_cores(root, allowed), ranks, threads)
    (threads,) = {share.threads for share in shares}
    return ["".join(str(cpu) for cpu in share.cpus if cpu < 8) for share in shares], threads


@pytest.mark.parametrize(
    ("ranks", "threads", "expected"),
    [
        (1, None, (["01234567"], 8)),
        (2, None, (["0123", "4567"], 4)),
        (2, 1, (["0123", "4567"], 1)),
        (3, None, (["01", "234", "567"], 2)),
        (4, None, (["01", "23", "45", "67"], 2)),
        (6, None, (["0", "1", "23", "4", "5", "67"], 1)),
        (9, None, (["01234567"] * 9, 1)),
        (2, 5, (["01234567"] * 2, 5)),
    ],
)
def test_ranks_get_their_own_cores(tmp_path, ranks, threads, expected):
    assert divide(two_sockets(tmp_path), ranks, threads) == expected


def test_a_cores_two_threads_stay_together_within_the_affinity(tmp_path):
    shares = divide_cores(find_cores(two_sockets(tmp_path), [0, 8, 5]), 2)
    assert [share.cpus for share in shares] == [[0, 8], [5]]


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "650000 100000"}
        | {"sys/fs/cgroup/a/b/cpu.max": "max 100000"},
        {"proc/self/cgroup": "3:cpu,cpuacct:/docker/1", "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 600}
        | {"sys/fs/cgroup/cpu/cpu.cfs_period_us": 100},
    ],
    ids=["v2", "v1"],
)
def test_threads_keep_within_the_quota(tmp_path, files):
    assert divide(two_sockets(tmp_path, files), 2) == (["0123", "4567"], 3)


def test_a_host_without_topology_files(tmp_path):
    assert divide(tmp_path, 2, allowed=range(4)) == (["01", "23"], 2)


def test_memory_is_the_minimum_of_host_and_cgroup(tmp_path):
    tree(tmp_path, {"proc/meminfo": "MemAvailable: 900 kB\nSwapFree: 100 kB"})
    assert available_memory(tmp_path) == 1000 * 1024
    group = {"memory.max": 5000, "memory.current": 4000, "memory.stat": "inactive_file 700"}
    tree(tmp_path / "sys/fs/cgroup", group)
    assert available_memory(tree(tmp_path, {"proc/self/cgroup": "0::/"})) == 1700
