"""Work that spans the rows of a shard group, which is the ranks that hold one copy of the weights."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import torch
import torch.distributed as dist

from shardtrain.distributed.device import send
from shardtrain.distributed.dims import ParallelDims
from shardtrain.distributed.world import World
from shardtrain.sharding.shards import rows_of


class ShardGroup:
    def __init__(self, dims: ParallelDims, world: World) -> None:
        self._world, self.size = world, dims.shard

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Add up `values` over the group. Every rank must call this."""
        if self.size == 1:
            return values
        total = values.to(self._world.device, copy=True)
        dist.all_reduce(total, group=self._world.mesh(self.size).get_group("shard"))
        return total.to(values.device)

    def map_whole(
        self, work: Callable[[torch.Tensor], torch.Tensor], parts: Iterable[torch.Tensor], shapes: list[torch.Size]
    ) -> Iterator[torch.Tensor]:
        """Yield this rank's rows of what `work` makes of each whole tensor, given its rows of each, in one dtype.

        Each tensor is put together on only one of the ranks that share it, and each of those has one at a time.
        """
        count, device = self.size, self._world.device
        if count == 1:
            yield from (work(send(part, device)).to(part.device) for part in parts)
            return
        group, own = self._world.mesh(count).get_group("shard"), self._world.rank % count
        parts = iter(parts)
        for first in range(0, len(shapes), count):
            batch, shape = list(islice(parts, count)), next(iter(shapes[first + own : first + count]), (0,))
            outgoing = torch.cat([send(part, device).flatten() for part in batch])
            sent = [part.numel() for part in batch] + [0] * (count - len(batch))
            received = [len(rows_of(shape[0], count, rank)) * math.prod(shape[1:]) for rank in range(count)]
            whole = outgoing.new_empty(sum(received))
            dist.all_to_all_single(whole, outgoing, received, sent, group)
            result = work(whole.view(shape)).flatten() if whole.numel() else whole
            dist.all_to_all_single(outgoing, result, sent, received, group)
            for part, values in zip(batch, outgoing.split(sent), strict=False):
                yield values.view(part.shape).to(part.device)
