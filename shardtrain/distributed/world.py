"""The ranks of a job, and joining them."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import TypeVar

import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardtrain.distributed import device as devices
from shardtrain.distributed.channel import Channel
from shardtrain.distributed.context_group import ContextGroup
from shardtrain.distributed.dims import ParallelDims
from shardtrain.distributed.faults.failure import end_failures_through
from shardtrain.distributed.faults.watchdog import Watchdog
from shardtrain.distributed.launch.launchers import adopt_slurm_environment
from shardtrain.distributed.launch.open_files import allow_sockets_to
from shardtrain.distributed.launch.rendezvous import meet
from shardtrain.utils.model_location import own_answers, relayed_answers

T = TypeVar("T")

# Three weeks, which still fit the 32-bit milliseconds in which sockets count.
_LONGEST_TIMEOUT_SECONDS = 2e6


@dataclass
class World:
    rank: int
    size: int
    rank_on_node: int
    ranks_on_node: int
    device: torch.device
    group: dist.ProcessGroup | None
    # Only in a process that shardtrain owns: it ends the process when the job fails.
    watchdog: Watchdog | None
    timeout: timedelta | None
    _meshes: dict[object, DeviceMesh] = field(default_factory=dict)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @cached_property
    def channel(self) -> Channel:
        return Channel()

    def core_share(self) -> float:
        """Count the cores that this rank may use, divided among the ranks that may use them too.

        Every rank must call this.
        """
        host, cores = socket.gethostname(), os.sched_getaffinity(0)
        neighbours = [other for other_host, other in self.channel.gather((host, cores)) if other_host == host]
        return len(cores) / sum(not cores.isdisjoint(other) for other in neighbours)

    def node_by_node(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, then on the other nodes' first ranks, and then on the rest.

        Later ranks find the downloads of earlier ones, and go by the answers that rank 0 has had from the Hub.
        """
        own_turn = 0 if self.is_main else 1 if self.rank_on_node == 0 else 2
        for turn in range(3):
            with self.channel.together():
                if turn == own_turn:
                    result = action()
            if turn == 0:
                answers = self.channel.broadcast(own_answers)
                if not self.is_main:
                    relayed_answers.update(answers)
        return result

    def dims(self, strategy: str = "none", shard_group_size: int | None = None, context: int = 1) -> ParallelDims:
        return ParallelDims.of(strategy, shard_group_size, self.size, self.ranks_on_node, context)

    def mesh(self, shard_count: int) -> DeviceMesh:
        """Return a mesh of groups of `shard_count` neighbouring ranks, each of which holds one copy of a model."""
        replicas = {"replicate": self.size // shard_count} if shard_count < self.size else {}
        return self._mesh(**replicas, shard=shard_count)

    def context_group(self, size: int) -> ContextGroup:
        """Return this rank's group of `size` neighbours. It is not FSDP's, whose prefetching it would queue behind."""
        mesh = self._mesh(data=self.size // size, context=size)
        return ContextGroup(size, self.rank % size, mesh.get_group("context"))

    def _mesh(self, **shape: int) -> DeviceMesh:
        if (key := tuple(shape.items())) not in self._meshes:
            self._meshes[key] = init_device_mesh(self.device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
            if self.timeout:
                # A mesh's groups would otherwise have the backend's default, which for NCCL is ten minutes.
                for group in self._meshes[key].get_all_groups():
                    group.set_timeout(self.timeout)
        return self._meshes[key]


_world: World | None = None


def join(timeout_seconds: float | None = None) -> World:
    """Return the job that this process belongs to, starting the process group if the caller has not.

    With a timeout, a watchdog ends this process when any rank fails, vanishes, or stalls for that long.
    """
    global _world
    if _world is not None and dist.is_initialized() and _world.group is dist.group.WORLD:
        return _world
    watchdog = timeout = None
    if dist.is_initialized():
        allow_sockets_to(dist.get_world_size())
        device = devices.device_of(dist.get_backend())
    else:
        adopt_slurm_environment()
        allow_sockets_to(int(os.environ.get("WORLD_SIZE", 1)))
        # Channels go over gloo, which cannot guess the interface any better than NCCL could.
        if (interface := os.environ.get("NCCL_SOCKET_IFNAME", "").lstrip("=")) in psutil.net_if_addrs():
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        device = devices.claim_device(int(os.environ.get("LOCAL_RANK", 0)))
        timeout_seconds = timeout_seconds and min(timeout_seconds, _LONGEST_TIMEOUT_SECONDS)
        # Longer than the watchdog's, which can say more about what went wrong.
        timeout = timedelta(seconds=timeout_seconds + 60) if timeout_seconds else None
        store, rank, size = meet(timeout or dist.default_pg_timeout)
        backend = "gloo" if devices.is_host(device) else "nccl"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        if timeout_seconds:
            watchdog = Watchdog(store, rank, size, timeout_seconds)
            end_failures_through(watchdog)
    rank, size = dist.get_rank(), dist.get_world_size()
    on_node = int(os.environ.get("LOCAL_RANK", rank)), int(os.environ.get("LOCAL_WORLD_SIZE", size))
    _world = World(rank, size, *on_node, device, dist.group.WORLD, watchdog, timeout)
    return _world


def leave() -> None:
    global _world
    if _world is not None and dist.is_initialized():
        _world.channel.any(False)
        if _world.watchdog:
            _world.watchdog.close()
            end_failures_through(None)
        # Again, so that the rank that hosts the store stays until no watchdog needs it.
        _world.channel.any(False)
        _world = None
        dist.destroy_process_group()
