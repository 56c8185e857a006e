"""The limit on open files. gloo has a socket to every other rank in each group, so 1,024 is too few for a large job."""

import os
import resource
from contextlib import suppress

from shardtrain.utils.errors import ShardtrainError

# A rank has up to five groups over gloo, and the store's host has two connections from each rank.
_WANTED_A_RANK, _WANTED_BESIDES = 8, 1024
# The trainer's channel and the saver's.
_NEEDED_A_RANK, _NEEDED_BESIDES = 2, 32


def allow_sockets_to(ranks: int) -> None:
    """Raise the soft limit on open files for a job of this size, and refuse a hard limit that cannot be enough."""
    wanted = _WANTED_BESIDES + _WANTED_A_RANK * ranks
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < _NEEDED_BESIDES + _NEEDED_A_RANK * ranks:
        raise ShardtrainError(
            f"{ranks} ranks need more open files than the hard limit of {hard} (`ulimit -Hn`). Have it raised to "
            f"{wanted}: with LimitNOFILE for slurmd, or --ulimit nofile for a container."
        )
    # A sandbox may forbid this, and the job may well fit without it.
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, _raised(soft, hard, wanted))
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and hasattr(resource, "prlimit"):
        # Then the store is in a torchrun, which does not raise its own limit.
        with suppress(OSError, ValueError):
            launcher = os.getppid()
            limits = resource.prlimit(launcher, resource.RLIMIT_NOFILE)
            resource.prlimit(launcher, resource.RLIMIT_NOFILE, _raised(*limits, wanted))


def _raised(soft: int, hard: int, wanted: int) -> tuple[int, int]:
    # Not to the hard limit, which can be a billion: some programs close every possible descriptor when they start.
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return soft, hard
    return wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard
