"""The cores and memory that this process may use, container limits included."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders(root, "cpu"):
        quota = _numbers(folder / "cpu.max") or _numbers(folder / "cpu.cfs_quota_us") + _numbers(
            folder / "cpu.cfs_period_us"
        )
        if len(quota) == 2:
            # Rounded down: one thread too many gets the whole group throttled.
            cores = min(cores, max(1, math.floor(quota[0] / quota[1])))
    return cores


def available_memory(root: Path = Path("/")) -> int:
    available = _available_to_host(root)
    for folder in _cgroup_folders(root, "memory"):
        if limit := _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes"):
            # The group's own usage counts page cache too, which would give way to us.
            words = _read(folder / "memory.stat").split()
            usage = dict(zip(words[::2], words[1::2], strict=False))
            available = min(available, limit[0] - int(usage.get("anon") or usage.get("total_rss") or 0))
    return available


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} bytes"


def _available_to_host(root: Path) -> int:
    if stated := re.search(r"MemAvailable: *(\d+) kB", _read(root / "proc/meminfo")):
        return 1024 * int(stated[1])
    import psutil  # only here, so that `make gpu-check` runs without it

    return psutil.virtual_memory().available


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, under cgroup v1 or v2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / part for part in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """Empty if the file is missing or states no limit."""
    words = _read(path).split()
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
