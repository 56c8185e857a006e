"""Host memory: how much is left, and keeping the allocator from hoarding it."""

import ctypes
import os
from pathlib import Path

import psutil

# The limit, the usage, and the key in memory.stat of the file cache that the kernel can drop.
_CGROUP_V2 = ("memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_M_MMAP_THRESHOLD = -3
_HUGE_PAGE_BYTES = 2 << 20


def use_huge_pages() -> None:
    """Makes fresh memory for large tensors cheap to touch. torch reads this when it first allocates."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def return_freed_tensors() -> None:
    """glibc keeps freed blocks of up to 32 MiB, and a sharded model's short-lived ones then double its memory."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _HUGE_PAGE_BYTES)


def available_host_bytes(membership: Path = Path("/proc/self/cgroup"), cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Free memory, within the limits that SLURM or a container puts on this process."""
    room = [psutil.virtual_memory().available]
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit_file, usage_file, cache_key = _CGROUP_V1 if controllers else _CGROUP_V2
        relative = Path(group.lstrip("/"))
        for ancestor in (relative, *relative.parents):
            folder = cgroups / controllers / ancestor
            try:
                statistics = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage_file).read_text()) - int(statistics.get(cache_key, 0))
                room.append(int((folder / limit_file).read_text()) - used)
            except (OSError, ValueError):
                continue  # No limit at this level: the file is absent, or says "max".
    return min(room)
