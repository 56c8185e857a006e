"""The outcome of one check, and what the checks share. Every rank must call each check."""

import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from shardtrain.distributed.device import synchronize
from shardtrain.distributed.world import World

# A smaller gain in speed may be noise, and is not worth a flag.
LEAST_GAIN = 1.03
_WINDOWS, _WINDOW_SECONDS = 3, 0.25


@dataclass(frozen=True)
class Finding:
    summary: str
    # Each says what is wrong, and what to do about it. The check has passed if there are none.
    problems: list[str] = field(default_factory=list)
    # The measurements, for the JSON report.
    details: Any = None
    # Flags that are off by default, and have proved right and faster here. Each has what it gained.
    flags: dict[str, str] = field(default_factory=dict)


def by_rank(value: Any, world: World) -> dict[str, Any]:
    """Gather a value from every rank, under a name such as "rank 3 on node1"."""
    return dict(world.channel.gather((f"rank {world.rank} on {socket.gethostname()}", value)))


def ranks_where(condition: bool, world: World) -> list[str]:
    return [name for name, holds in by_rank(condition, world).items() if holds]


def calls_per_second(work: Callable[[], object], burst: int, device: torch.device) -> float:
    """Measure `work`, in the best of a few windows."""
    rates = []
    for _ in range(_WINDOWS):
        started, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < _WINDOW_SECONDS:
            for _ in range(burst):
                work()
            synchronize(device)
            calls += burst
        rates.append(calls / elapsed)
    return max(rates)
