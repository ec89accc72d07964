"""What this process may take: RAM, as the smaller of what is available and its cgroup's headroom, and cores."""

import os
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from ..spec.options import MemoryOptions

# Per cgroup version: the limits' files, the usage's file, and the page cache's lines in memory.stat.
# Past memory.high the kernel throttles a process to a crawl.
_V2 = (("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file"))
_V1 = (("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))


def available_ram(root: Path = Path("/")) -> int:
    return max(0, min([_system(root), *_cgroup_headrooms(root)]))


def host_budget_of(options: MemoryOptions, shares_ram: bool) -> int:
    """The RAM that offload may take behind a GPU. One that shares the RAM would gain nothing by it."""
    if options.host_budget is not None:
        return options.host_budget
    return 0 if shares_ram else available_ram() // (2 * options.local_processes)


def _system(root: Path) -> int:
    try:
        return int((root / "proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]) * 1024
    except (OSError, IndexError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _cgroup_headrooms(root: Path) -> Iterator[int]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        # A limit on any ancestor binds too, and a container sees its own group at the mount's top.
        group = Path(path.lstrip("/"))
        limits, usage, cache = _V1 if controllers else _V2
        for folder, limit in product((group, *group.parents), limits):
            if (headroom := _headroom(mount / folder, limit, usage, cache)) is not None:
                yield headroom


def _headroom(folder: Path, limit: str, usage: str, cache: tuple[str, ...]) -> int | None:
    try:
        free = int((folder / limit).read_text()) - int((folder / usage).read_text())
    except (OSError, ValueError):  # no such group, or a limit of "max"
        return None
    try:
        lines = [line.split() for line in (folder / "memory.stat").read_text().splitlines()]
    except OSError:
        return free
    return free + sum(int(line[1]) for line in lines if line and line[0] in cache)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
