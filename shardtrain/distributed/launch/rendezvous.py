"""The rendezvous of one attempt's ranks."""

import os
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from shardtrain.utils.errors import ShardtrainError


def meet(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """Return an empty store that all ranks share, this rank, and the number of ranks."""
    if "RANK" not in os.environ:
        return dist.HashStore(), 0, 1
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        store = dist.PrefixStore("shardtrain", store)
        # torchrun keeps its store across restarts, with the dead attempt's addresses in it. Its restart count
        # cannot tell attempts apart, since each node counts for itself, so rank 0 hands out a new name.
        attempt = _hand_out_name(store, size, timeout) if rank == 0 else _collect_name(store)
    except (dist.DistError, TimeoutError) as error:
        raise ShardtrainError(
            f"the {os.environ['WORLD_SIZE']} ranks did not all meet at {os.environ['MASTER_ADDR']}:"
            f"{os.environ['MASTER_PORT']} ({str(error).splitlines()[0]}). Check that every node has started and "
            "reaches that address, or set MASTER_ADDR and MASTER_PORT."
        ) from error
    return dist.PrefixStore(attempt, store), rank, size


def _hand_out_name(store: dist.Store, size: int, timeout: timedelta) -> str:
    attempt, answered = uuid.uuid4().hex, 0
    deadline = time.monotonic() + timeout.total_seconds()
    while missing := size - 1 - store.add(f"{attempt}/arrived", 0):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{missing} missing after {timeout.total_seconds():.0f} s")
        while answered < store.add("tickets", 0):
            answered += 1
            store.set(f"ticket/{answered}", attempt)
        time.sleep(0.01)
    return attempt


def _collect_name(store: dist.Store) -> str:
    attempt = store.get(f"ticket/{store.add('tickets', 1)}").decode()
    store.add(f"{attempt}/arrived", 1)
    return attempt
