"""How many cores this process may use."""

import os
from collections.abc import Iterator


def _words(path: str) -> list[str]:
    try:
        with open(path) as file:
            return file.read().split()
    except OSError:
        return []


def _cgroup_folders(root: str) -> Iterator[str]:
    """This process's CPU cgroups and their ancestors, each of which may set a quota."""
    for line in _words(f"{root}/proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            parts = path.split("/")
            for depth in range(len(parts)):
                yield f"{root}/sys/fs/cgroup/{'cpu' if controllers else ''}{'/'.join(parts[: depth + 1])}"


def usable_cores(root: str = "") -> int:
    """The smaller of Python's count, which follows the affinity mask, and the cgroup quota; at least 1."""
    cores = os.process_cpu_count() or 1
    for folder in _cgroup_folders(root):
        limit = _words(f"{folder}/cpu.max") or _words(f"{folder}/cpu.cfs_quota_us") + _words(
            f"{folder}/cpu.cfs_period_us"
        )
        if len(limit) == 2 and limit[0].isdecimal():
            cores = min(cores, max(1, int(limit[0]) // int(limit[1])))
    return cores
