"""The cores and memory that this process may use, container limits included."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil


def usable_cores(root: Path = Path("/")) -> int:
    """The number of cores that both the affinity mask and the cgroup's CPU quota allow. `root` holds /proc and /sys."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders(root, "cpu"):
        limit = _read_numbers(folder / "cpu.max")
        if not limit:  # cgroup v1 has a file for each of the two numbers
            limit = _read_numbers(folder / "cpu.cfs_quota_us") + _read_numbers(folder / "cpu.cfs_period_us")
        if len(limit) == 2:
            quota, period = limit
            # The quota is rounded down, since one thread too many gets the whole cgroup throttled.
            cores = min(cores, max(1, math.floor(quota / period)))
    return cores


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this process can still allocate, within both the host's memory and the cgroup's limit."""
    available = _available_to_host(root)
    for folder in _cgroup_folders(root, "memory"):
        if limit := _memory_limit(folder):
            # Only anonymous memory counts as used, since the kernel evicts the page cache when memory is short.
            words = _read(folder / "memory.stat").split()
            usage = dict(zip(words[::2], words[1::2], strict=False))
            available = min(available, limit[0] - int(usage.get("anon") or usage.get("total_rss") or 0))
    return available


def total_memory(root: Path = Path("/")) -> int:
    """The bytes that the host has, or the cgroup's limit if that is less."""
    limits = (limit for folder in _cgroup_folders(root, "memory") for limit in _memory_limit(folder))
    return min([psutil.virtual_memory().total, *limits])


def format_bytes(num_bytes: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if num_bytes >= size:
            return f"{num_bytes / size:.1f} {unit}"
    return f"{num_bytes:.0f} bytes"


def _memory_limit(folder: Path) -> list[int]:
    return _read_numbers(folder / "memory.max") or _read_numbers(folder / "memory.limit_in_bytes")


def _available_to_host(root: Path) -> int:
    if match := re.search(r"MemAvailable: *(\d+) kB", _read(root / "proc/meminfo")):
        return 1024 * int(match[1])
    return psutil.virtual_memory().available


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and of its ancestors, under cgroup v1 or v2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / part for part in (group, *group.parents))


def _read_numbers(path: Path) -> list[int]:
    """Returns the numbers in a cgroup file. The list is empty if the file is missing or sets no limit."""
    words = _read(path).split()
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
