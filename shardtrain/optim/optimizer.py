"""An optimizer says how it is built, what it reduces across ranks, and the shape and size of its state.

It works on plain tensors: each rank's own rows of the trained weights. docs/contributing.md shows how to add one.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, NamedTuple

import torch

from shardtrain.config.registry import Component
from shardtrain.config.schema import TrainConfig
from shardtrain.methods.method import LearningSettings
from shardtrain.optim.schedules import schedule
from shardtrain.sharding.data_parallel import DataParallel
from shardtrain.sharding.lazy_weights import Weights
from shardtrain.sharding.replica_share import ReplicaShare
from shardtrain.sharding.shards import LocalRows, local_rows
from shardtrain.utils.torch_internals import scale_all


class StateBytes(NamedTuple):
    """This is the size of one shard's state, in memory and in a checkpoint."""

    held: int
    stored: int


class Optimizer(Component, ABC):
    # What it keeps for each parameter. "rows" are shaped and sharded like the parameter, and a "scalar" is alike on all
    # ranks. Both are stored in fp32.
    state_shapes: ClassVar[Mapping[str, Literal["rows", "scalar"]]]
    # Whether a value's update depends on no other value. If not, `local_sums` must say what the ranks add up.
    is_elementwise: ClassVar[bool]

    def __init__(
        self,
        config: TrainConfig,
        weights: DataParallel,
        share: ReplicaShare,
        learning: Mapping[str, LearningSettings],
        total_steps: int,
    ) -> None:
        """`learning` has an entry for each component that trains, the denoiser or its ControlNet first."""
        self._config, self._weights, self._share = config, weights, share
        self._shares_step = self.shares_step(config)
        self._shards = {name: weights.shards[name] for name in (share.names if self._shares_step else weights.shards)}
        self._peaks = [settings.rate for settings in learning.values()]
        self._schedule = schedule(config, total_steps, self._peaks[0])
        groups: list[dict[str, Any]] = [
            {
                "params": [shard for name, shard in self._shards.items() if name.startswith(f"{component}.")],
                "lr": rate,
                **({} if weight_decay is None else {"weight_decay": weight_decay}),
            }
            for component, (rate, weight_decay) in learning.items()
        ]
        self.inner = self.build(groups)

    @classmethod
    def check_installed(cls, config: TrainConfig) -> None:
        """Refuse, before any model loads, settings that need a missing package."""

    @classmethod
    def shares_step(cls, config: TrainConfig) -> bool:
        """Say whether each replica updates only its share. On the host, a step is dearer than a broadcast."""
        return config.cpu_offload and cls.is_elementwise

    @classmethod
    def state_bytes(cls, config: TrainConfig, shard_shape: torch.Size) -> StateBytes:
        size = 4 * shard_shape.numel() * sum(shape == "rows" for shape in cls.state_shapes.values())
        return StateBytes(size, size)

    @abstractmethod
    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer: ...

    def local_sums(self, shards: list[torch.Tensor]) -> torch.Tensor:
        """Return this rank's terms of the sums that span whole tensors. The shards have their gradients."""
        return torch.empty(0)

    def update(self, rates: list[Any], sums: torch.Tensor | None) -> None:
        """Step at each group's rate. `sums` are those of `local_sums` over all shards, unless it is elementwise."""
        for group, rate in zip(self.inner.param_groups, rates, strict=True):
            group["lr"] = rate
        self.inner.step()

    def learning_rate(self, finished_steps: int) -> float:
        """Return the first trained component's learning rate for the next update."""
        return self._peaks[0] * self._schedule(finished_steps)

    def step(self, gradients: dict[str, torch.Tensor], factor: float, finished_steps: int) -> None:
        """Apply `gradients` times `factor`. Every rank must call this."""
        shards = list(self._shards.values())
        if factor != 1 and shards:
            scale_all([gradients[name] for name in self._shards], factor)
        for name, shard in self._shards.items():
            shard.grad = gradients[name]
        sums = None if self.is_elementwise else self._share.sum_over_shards(self.local_sums(shards))
        self.update([peak * self._schedule(finished_steps) for peak in self._peaks], sums)
        for shard in shards:
            shard.grad = None
        if self._shares_step:
            self._share.broadcast(self._weights.shards)

    def state(self) -> dict[str, LocalRows]:
        """Return this rank's part of the state, under the names that a checkpoint gives it."""
        parts = {}
        for name, shard in self._shards.items():
            rows = LocalRows.of(self._weights.parameters[name])
            for key, tensor in self.inner.state.get(shard, {}).items():
                part = replace(rows, rows=tensor) if self.state_shapes[key] == "rows" else LocalRows.of(tensor)
                parts.update(self.stored_parts(f"{name}.{key}", self._share.owned(part) if self._shares_step else part))
        return parts

    def restore(self, stored: Weights) -> None:
        for name, shard in self._shards.items():
            rows = local_rows(self._weights.parameters[name])
            for key in self.state_shapes:
                if f"{name}.{key}" in stored:
                    self.inner.state[shard][key] = self.restored(name, key, shard, rows, stored)

    def stored_parts(self, name: str, part: LocalRows) -> dict[str, LocalRows]:
        """Return what a checkpoint holds for one entry of the state."""
        return {name: part}

    def restored(self, name: str, key: str, shard: torch.Tensor, rows: slice, stored: Weights) -> torch.Tensor:
        """Read one entry of a parameter's state back."""
        source = stored[f"{name}.{key}"]
        values = source.read(rows) if self.state_shapes[key] == "rows" else source.whole()
        return values.to(shard.device, torch.float32, copy=True).contiguous()
