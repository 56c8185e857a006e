"""This module divides work among replicas, which are the ranks that hold the same rows of every weight."""

import heapq
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch
import torch.distributed as dist

from shardtrain.distributed.device import send, synchronize
from shardtrain.distributed.dims import ParallelDims
from shardtrain.distributed.world import World
from shardtrain.sharding.shards import LocalRows, rows_of


def assign_owners(sizes: Mapping[str, int], replicas: int) -> dict[str, int]:
    """Give each tensor to one replica, largest first, so that all get about as many values."""
    loads, owners = [(0, replica) for replica in range(replicas)], {}
    for name, size in sorted(sizes.items(), key=lambda item: -item[1]):
        load, owners[name] = loads[0]
        heapq.heapreplace(loads, (load + size, owners[name]))
    return owners


class ReplicaShare:
    """This names the tensors that one rank looks after for all replicas."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], dims: ParallelDims, world: World) -> None:
        self._world, self._shard_count, self._replicas = world, dims.shard, dims.replicas
        self._owners = assign_owners({name: tensor.numel() for name, tensor in tensors.items()}, dims.replicas)
        self.names = [name for name in tensors if self._owners[name] == dims.replica_index(world.rank)]

    def sum_over_shards(self, values: torch.Tensor) -> torch.Tensor:
        """Add up `values` over the ranks that hold one copy of the weights. Every rank must call this."""
        if self._shard_count == 1:
            return values
        total = values.to(self._world.device, copy=True)
        dist.all_reduce(total, group=self._world.mesh(self._shard_count).get_group("shard"))
        return total.to(values.device)

    def map_whole(
        self, work: Callable[[torch.Tensor], torch.Tensor], parts: list[torch.Tensor], shapes: list[torch.Size]
    ) -> Iterator[torch.Tensor]:
        """Yield this rank's rows of what `work` makes of each whole tensor, given its rows of each, in one dtype.

        Each tensor is put together on only one of the ranks that share it, and each of those has one at a time.
        """
        count, device = self._shard_count, self._world.device
        if count == 1:
            yield from (work(send(part, device)).to(part.device) for part in parts)
            return
        group, own = self._world.mesh(count).get_group("shard"), self._world.rank % count
        for first in range(0, len(parts), count):
            batch, shape = parts[first : first + count], next(iter(shapes[first + own : first + count]), (0,))
            outgoing = torch.cat([send(part, device).flatten() for part in batch])
            sent = [part.numel() for part in batch] + [0] * (count - len(batch))
            received = [len(rows_of(shape[0], count, rank)) * math.prod(shape[1:]) for rank in range(count)]
            whole = outgoing.new_empty(sum(received))
            dist.all_to_all_single(whole, outgoing, received, sent, group)
            result = work(whole.view(shape)).flatten() if whole.numel() else whole
            dist.all_to_all_single(outgoing, result, sent, received, group)
            for part, values in zip(batch, outgoing.split(sent), strict=False):
                yield values.view(part.shape).to(part.device)

    def broadcast(self, shards: Mapping[str, torch.Tensor]) -> None:
        """Overwrite each shard with its owner's. Every rank must call this."""
        if self._replicas == 1:
            return
        world, count = self._world, self._shard_count
        group = world.mesh(count).get_group("replicate") if count > 1 else None
        for name, shard in shards.items():
            owner = self._owners[name] * count + world.rank % count
            if shard.numel():
                # NCCL cannot reach offloaded shards, so they pass through the device.
                on_device = shard.to(world.device, non_blocking=True)
                dist.broadcast(on_device, owner, group)
                if on_device is not shard and owner != world.rank:
                    shard.copy_(on_device, non_blocking=True)
        # Only the host can read a shard too early. On the device, later work queues behind the broadcasts.
        if any(shard.is_cpu for shard in shards.values()):
            synchronize(world.device)

    def owned(self, part: LocalRows) -> LocalRows:
        """Mark a checkpoint's part as one that the other replicas do not hold."""
        copies = part.copies // self._replicas
        return replace(part, copies=copies, copy_index=part.copy_index % copies)
