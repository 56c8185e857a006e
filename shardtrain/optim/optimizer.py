"""The base class of optimizers: how one is built, what it reduces across ranks, and the shape of its state.

It works on plain tensors: each rank's own rows of the trained weights. docs/plugins.md shows how to add one.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch

from shardtrain.config.registry import Component
from shardtrain.config.schema import TrainConfig
from shardtrain.methods.method import LearningSettings
from shardtrain.optim.schedules import schedule
from shardtrain.sharding.data_parallel import DataParallel
from shardtrain.sharding.fsdp.shard_group import ShardGroup
from shardtrain.sharding.replicas.share import ReplicaShare
from shardtrain.sharding.shards import LocalRows, local_rows
from shardtrain.sharding.weights.lazy import Weights
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import log


class StateBytes(NamedTuple):
    """The size of one shard's state, in memory and in a checkpoint."""

    held: int
    stored: int


class StateEntry(NamedTuple):
    """One tensor of a parameter's state."""

    shape: tuple[int, ...] = ()
    # Whether its rows are divided among the ranks as the parameter's are. Otherwise it is alike on all of them.
    is_sharded: bool = False


class Parameter(NamedTuple):
    """A trained parameter, as an optimizer with a step of its own sees it."""

    name: str
    whole_shape: torch.Size
    shard: torch.Tensor
    gradient: torch.Tensor
    state: dict[str, torch.Tensor]
    group: dict[str, Any]


class Optimizer(Component, ABC):
    # The keys of each parameter's state: those that are shaped and sharded like it, and those that are one number.
    like_weights: ClassVar[tuple[str, ...]] = ()
    scalars: ClassVar[tuple[str, ...]] = ()
    # Whether a value's update depends on no other value. If not, `update` must use `sum_over_shards`.
    is_elementwise: ClassVar[bool]

    def __init__(
        self,
        config: TrainConfig,
        weights: DataParallel,
        share: ReplicaShare,
        shard_group: ShardGroup,
        learning: Mapping[str, LearningSettings],
        total_steps: int,
    ) -> None:
        """Build a parameter group for each component in `learning`. The denoiser or its ControlNet comes first."""
        self._config, self._weights, self._share, self._shard_group = config, weights, share, shard_group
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
        self.inner = self.build(groups, config)
        self._has_checked_state = False

    @classmethod
    def check_settings(cls, config: TrainConfig) -> None:
        """Refuse or warn before any model loads, as of settings that need a missing package."""

    @classmethod
    def shares_step(cls, config: TrainConfig) -> bool:
        """Say whether each replica updates only its share. On the host, a step is dearer than a broadcast."""
        return config.cpu_offload and cls.is_elementwise

    @classmethod
    def state_of(cls, name: str, shape: torch.Size) -> dict[str, StateEntry]:
        """Describe the state of a parameter, or of a shard of it. All of it is stored in fp32."""
        sharded = dict.fromkeys(cls.like_weights, StateEntry(shape, is_sharded=True))
        return dict.fromkeys(cls.scalars, StateEntry()) | sharded

    @classmethod
    def state_bytes(cls, config: TrainConfig, name: str, shard_shape: torch.Size) -> StateBytes:
        size = 4 * sum(math.prod(entry.shape) for entry in cls.state_of(name, shard_shape).values() if entry.shape)
        return StateBytes(size, size)

    @abstractmethod
    def build(self, groups: list[dict[str, Any]], config: TrainConfig) -> torch.optim.Optimizer:
        """Return `inner`, which holds the groups and the state."""

    def update(self) -> None:
        """Step. The shards have their gradients, which may be overwritten, and the groups their rates."""
        self.inner.step()

    def metrics(self) -> Mapping[str, torch.Tensor | float]:
        """Return numbers to log with an update, as they are before its step. They must be alike on all ranks."""
        return {}

    def sum_over_shards(self, values: torch.Tensor) -> torch.Tensor:
        """Add up each rank's terms of sums that span whole tensors. Every rank must call this."""
        return self._shard_group.sum(values)

    def parameters(self) -> Iterator[Parameter]:
        """Yield what this rank updates. State that is missing starts as zeros."""
        groups = {id(shard): group for group in self.inner.param_groups for shard in group["params"]}
        for name, shard in self._shards.items():
            if not (state := self.inner.state[shard]):
                state |= {key: shard.new_zeros(entry.shape) for key, entry in self.state_of(name, shard.shape).items()}
            assert shard.grad is not None
            yield Parameter(name, self._weights.parameters[name].shape, shard, shard.grad, state, groups[id(shard)])

    def learning_rate(self, finished_steps: int) -> float:
        """Return the first trained component's learning rate for the next update."""
        return self._peaks[0] * self._schedule(finished_steps)

    def step(self, gradients: dict[str, torch.Tensor], factor: float, finished_steps: int) -> None:
        """Apply `gradients` times `factor`. Every rank must call this."""
        shards = list(self._shards.values())
        if factor != 1 and shards:
            self._weights.scale({name: gradients[name] for name in self._shards}, factor)
        for name, shard in self._shards.items():
            shard.grad = gradients[name]
        for group, peak in zip(self.inner.param_groups, self._peaks, strict=True):
            group["lr"] = peak * self._schedule(finished_steps)
        options_before = [dict(group) for group in self.inner.param_groups]
        self.update()
        for shard in shards:
            shard.grad = None
        if self._shares_step:
            self._share.broadcast(self._weights.shards)
        # The first checkpoint may be hours away. An optimizer may make no state while its rate is zero.
        if not self._has_checked_state and any(group["lr"] for group in options_before):
            self._has_checked_state = True
            self._check_state()
            self._warn_of_changed_options(options_before)

    def _check_state(self) -> None:
        """Refuse state that would not come back from a checkpoint as it is."""
        for name, shard in self._shards.items():
            entries = self.state_of(name, shard.shape)
            for key, value in self.inner.state.get(shard, {}).items():
                if key not in entries:
                    raise ShardtrainError(f'--optimizer {self.name} keeps "{key}", but does not declare it')
                shape, is_tensor = list(entries[key].shape), isinstance(value, torch.Tensor)
                if not (is_tensor and value.dtype == torch.float32 and list(value.shape) == shape):
                    found = (
                        f"{value.dtype} of {list(value.shape)}" if is_tensor else f"of the type {type(value).__name__}"
                    )
                    raise ShardtrainError(
                        f'--optimizer {self.name}: "{key}" of {name} must be an fp32 tensor of the shape {shape}, '
                        f"and is {found}"
                    )

    def _warn_of_changed_options(self, before: list[dict[str, Any]]) -> None:
        """Many packaged optimizers count their steps in their groups, where a resume would start again from zero."""
        pairs = zip(self.inner.param_groups, before, strict=True)
        changed = {key for group, old in pairs for key, value in group.items() if value is not old.get(key)}
        for key in sorted(changed - {"lr"}):
            log.warning(
                f'--optimizer {self.name} changes "{key}" in its parameter groups, which no checkpoint holds. '
                "If later updates depend on it, keep it in a parameter's state, or a resumed run will differ."
            )

    def state(self) -> dict[str, LocalRows]:
        """Return this rank's part of the state, under the names that a checkpoint gives it."""
        self._check_state()
        parts = {}
        for name, shard in self._shards.items():
            rows = LocalRows.of(self._weights.parameters[name])
            entries = self.state_of(name, rows.shape)
            for key, tensor in self.inner.state.get(shard, {}).items():
                shape, is_sharded = entries[key]
                part = replace(rows, rows=tensor, shape=torch.Size(shape)) if is_sharded else LocalRows.of(tensor)
                parts.update(self.stored_parts(f"{name}.{key}", self._share.owned(part) if self._shares_step else part))
        return parts

    def restore(self, stored: Weights) -> None:
        for name, shard in self._shards.items():
            rows = local_rows(self._weights.parameters[name])
            for key in self.state_of(name, shard.shape):
                if f"{name}.{key}" in stored:
                    self.inner.state[shard][key] = self.restored(name, key, shard, rows, stored)

    def stored_parts(self, name: str, part: LocalRows) -> dict[str, LocalRows]:
        """Return what a checkpoint holds for one entry of the state."""
        return {name: part}

    def restored(self, name: str, key: str, shard: torch.Tensor, rows: slice, stored: Weights) -> torch.Tensor:
        """Read one entry of a parameter's state back."""
        source = stored[f"{name}.{key}"]
        values = source.read(rows) if self.state_of(name, shard.shape)[key].is_sharded else source.whole()
        device = "cpu" if key == "step" and self.counts_on_host() else shard.device
        return values.to(device, torch.float32, copy=True).contiguous()

    def counts_on_host(self) -> bool:
        """Say where "step" belongs. torch's unfused optimizers read it, and on the device each read would be a wait."""
        options = self.inner.defaults
        return "foreach" in options and not (options.get("fused") or options.get("capturable"))
