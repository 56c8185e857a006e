"""Dividing work among replicas, which are the ranks that hold the same rows of every weight."""

import heapq
from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.distributed as dist

from shardtrain.distributed.device import synchronize
from shardtrain.distributed.dims import ParallelDims
from shardtrain.distributed.world import World
from shardtrain.sharding.shards import LocalRows


def assign_owners(sizes: Mapping[str, int], replicas: int) -> dict[str, int]:
    """Give each tensor to one replica, largest first, so that all get about as many values."""
    loads, owners = [(0, replica) for replica in range(replicas)], {}
    for name, size in sorted(sizes.items(), key=lambda item: -item[1]):
        load, owners[name] = loads[0]
        heapq.heapreplace(loads, (load + size, owners[name]))
    return owners


class ReplicaShare:
    """The tensors that one rank looks after for all replicas."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], dims: ParallelDims, world: World) -> None:
        self._world, self._shard_count, self._replicas = world, dims.shard, dims.replicas
        self._owners = assign_owners({name: tensor.numel() for name, tensor in tensors.items()}, dims.replicas)
        self.names = [name for name in tensors if self._owners[name] == dims.replica_index(world.rank)]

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
