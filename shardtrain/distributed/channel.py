"""The channel through which ranks agree, and learn of each other's failures."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardtrain.utils.errors import OtherRankFailed, ShardtrainError
from shardtrain.utils.heartbeat import grace_period

T = TypeVar("T")

# Ranks wait here while another downloads or exports. A rank that dies closes its sockets, which ends the
# wait at once, so the limit can be generous.
_HOST_TIMEOUT = timedelta(hours=12)


class Channel:
    """Small messages between all ranks. They go over gloo, so they never wait for a device.

    Every rank must call each method, from one thread at a time. A rank may wait here for hours, since the one that it
    waits for has a watchdog of its own.

    Each call opens with the same all-reduce. A rank that has failed can therefore answer whichever call the others
    make next, and they raise `OtherRankFailed` from it.
    """

    def __init__(self) -> None:
        self.group: Any = dist.new_group(backend="gloo", timeout=_HOST_TIMEOUT)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        # Whether this rank has arrived at a call, and others have not.
        self.is_waiting = False
        # The latest error that all ranks know of.
        self._shared: BaseException | None = None

    def any(self, flag: bool) -> bool:
        flags, failures = self._count(flag, has_failed=False)
        if failures:
            self._shared = OtherRankFailed(next(filter(None, self._gather(None))))
            raise self._shared
        return bool(flags)

    def gather(self, value: T) -> list[T]:
        self.any(False)
        return self._gather(value)

    @grace_period()
    def broadcast(self, value: object) -> Any:
        """Return rank 0's value."""
        self.any(False)
        return self._broadcast(value)

    @grace_period()
    def reduce(self, value: T, combine: Callable[[T, T], T]) -> T:
        """Combine all ranks' values, in the order of the ranks. `combine` must not fail.

        They meet along a binary tree. So unlike in `gather`, no rank receives more than log2(ranks) of them.
        """
        self.any(False)
        distance = 1
        while distance < self.size and not self.rank & distance:
            if self.rank + distance < self.size:
                value = combine(value, self._receive(self.rank + distance))
            distance *= 2
        if self.rank:
            self._send(value, self.rank - distance)
        return self._broadcast(value)

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and give every rank its result or its failure."""
        with self.sharing_failure():
            result = action() if self.rank == 0 else None
        return self.broadcast(result)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank if the block fails on any. The block must not contain a device collective."""
        with self.sharing_failure():
            yield
        self.any(False)

    @contextmanager
    def sharing_failure(self) -> Iterator[None]:
        """Do what `together` does, for a block whose next collective is a call of this channel anyway."""
        try:
            yield
        except Exception as error:
            self.share_failure(error)
            raise

    def share_failure(self, error: Exception, seconds: float | None = None) -> None:
        """Tell the others of an error, unless they know. Raise RuntimeError if they do not come within `seconds`."""
        if not self._is_shared(error):
            self._count(False, has_failed=True, seconds=seconds)
            readable = isinstance(error, ShardtrainError)
            self._gather(str(error) if readable else f"rank {self.rank}: {type(error).__name__}: {error}")
            self._shared = error

    def meet(self, seconds: float) -> None:
        """Wait for all ranks. Raise RuntimeError if they do not come within `seconds`."""
        self._count(False, has_failed=False, seconds=seconds)

    def _is_shared(self, error: BaseException | None) -> bool:
        return error is not None and (error is self._shared or self._is_shared(error.__cause__))

    @grace_period()
    def _count(self, flag: bool, *, has_failed: bool, seconds: float | None = None) -> list[int]:
        counts = torch.tensor([int(flag), int(has_failed)])
        self.is_waiting = True
        try:
            work: Any = dist.all_reduce(counts, group=self.group, async_op=True)
            work.wait(timedelta(seconds=seconds) if seconds else _HOST_TIMEOUT)
        finally:
            self.is_waiting = False
        return counts.tolist()

    @grace_period()
    def _gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def _broadcast(self, value: object) -> Any:
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self.group)
        return box[0]

    def _send(self, value: object, rank: int) -> None:
        dist.send_object_list([value], dst=rank, group=self.group)

    def _receive(self, rank: int) -> Any:
        box = [None]
        dist.recv_object_list(box, src=rank, group=self.group)
        return box[0]
