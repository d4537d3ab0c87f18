"""The limits of this process's control groups, in cgroup v1 and v2.

A limit on any ancestor applies too, as under systemd and Slurm. See the kernel's
Documentation/admin-guide/cgroup-v2.rst and cgroup-v1/memory.rst.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def free_bytes(root: Path = ROOT) -> float:
    """What can still be allocated, after all the processes in each group. Infinite if unlimited."""
    free = math.inf
    for group in _groups(root, "memory"):
        limits = _numbers(group, "memory.max", "memory.limit_in_bytes")
        usage = _numbers(group, "memory.current", "memory.usage_in_bytes")
        if limits and usage:
            words = _read(group / "memory.stat").split()
            stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            # In v1, "total_" includes the descendants. Shared memory is on neither list of files.
            reclaimable = sum(
                stat.get(f"total_{name}", stat.get(name, 0))
                for name in ("active_file", "inactive_file", "slab_reclaimable")
            )
            # In v1, this is the least limit of all ancestors, those outside a container too.
            limit = min(limits[0], stat.get("hierarchical_memory_limit", math.inf))
            free = min(free, max(0, limit - max(0, usage[0] - reclaimable)))
    return free


def cpu_quota(root: Path = ROOT) -> float:
    """In cores. Infinite if unlimited."""
    cores = math.inf
    for group in _groups(root, "cpu"):
        numbers = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(numbers) == 2:  # without a quota, there is only the period
            cores = min(cores, numbers[0] / numbers[1])
    return cores


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's group, and of each ancestor that is visible."""
    paths: dict[str, str] = {}
    for line in _read(_MEMBERSHIP).split("\n"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if line:
            paths |= dict.fromkeys(controllers.split(","), path)  # v2 names no controller
    yield from _ancestors(root, paths.get("", "/"))
    if not (root / "cgroup.controllers").exists():  # v1 has a mount for each controller
        yield from _ancestors(root / controller, paths.get(controller, "/"))


def _ancestors(mount: Path, path: str) -> Iterator[Path]:
    parts = [part for part in path.split("/") if part]
    if ".." in parts:  # the group is outside this cgroup namespace
        return
    # A container without a cgroup namespace has only its own subtree mounted.
    while parts and not os.path.isdir(mount.joinpath(*parts)):  # noqa: PTH112 (it never raises)
        del parts[0]
    for depth in range(len(parts) + 1):
        yield mount.joinpath(*parts[:depth])


def _numbers(group: Path, *names: str) -> list[int]:
    """Those in the files that exist. No limit is written "max" or -1, and is left out."""
    return [int(word) for name in names for word in _read(group / name).split() if word.isdigit()]


def _read(file: Path) -> str:
    """Empty on another system, or where the controller is off or the file is hidden from us."""
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
