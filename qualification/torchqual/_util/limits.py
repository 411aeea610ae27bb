"""The cores and the memory that this process may use. In a container, the usual calls give the host's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

GROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores(groups: Path = GROUPS, membership: Path = MEMBERSHIP) -> int:
    limits = [len(os.sched_getaffinity(0))]
    for folder in _folders(groups, membership, "cpu"):
        quota = _numbers(folder / "cpu.max") or _numbers(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        if quota and quota[0] > 0:
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def available_bytes(groups: Path = GROUPS, membership: Path = MEMBERSHIP) -> int:
    limits = [psutil.virtual_memory().available]
    for folder in _folders(groups, membership, "memory"):
        found = _numbers(folder / "memory.max", folder / "memory.current") or _numbers(
            folder / "memory.limit_in_bytes", folder / "memory.usage_in_bytes"
        )
        if found:
            limits.append(found[0] - found[1] + _cached_files(folder))
    return min(limits)


def _folders(groups: Path, membership: Path, controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in either version of them."""
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (groups / controllers / each for each in (own, *own.parents))


def _numbers(*files: Path) -> list[int] | None:
    """None for a file that is not there, and for the word `max`, which means no limit."""
    with suppress(OSError, ValueError):
        return [int(word) for file in files for word in file.read_text().split()]
    return None


def _cached_files(folder: Path) -> int:
    """They count as used, but give way."""
    with suppress(OSError):
        figures = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return sum(int(figures.get(name, 0)) for name in ("inactive_file", "active_file"))
    return 0
