"""The host's free memory, its allocator and the garbage collector."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

# The limit, the usage, and the key in memory.stat of the file cache that the kernel can drop.
_CGROUP_V2 = ("memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
# The parameters of glibc's mallopt.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def tune_allocator(*, frugal: bool) -> None:
    """Tune glibc's allocator for training on the CPU, where torch has no caching allocator of its own.

    It keeps freed blocks of up to 32 MiB, of which a sharded model makes enough to double its memory; and it
    returns larger ones, whose pages must then be faulted in again at every step.
    """
    settings = {_M_MMAP_THRESHOLD: 2 << 20} if frugal else {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1}
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for parameter, value in settings.items():
            mallopt(parameter, value)


def available_host_bytes(membership: Path = Path("/proc/self/cgroup"), cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the free memory, within the limits that SLURM or a container puts on this process."""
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


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Leave the objects that exist now out of garbage collection for a block. Make no model before it.

    Walking the libraries' objects takes 0.4 s, which would hold up all ranks, in another update for each.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
