"""AdamW on sharded weights, its schedule, and its state by name."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from diffusers.optimization import get_scheduler

from shardtrain.config.schema import TrainConfig
from shardtrain.methods.method import Method
from shardtrain.runtime.private import new_8bit_moment, scale_all
from shardtrain.sharding.data_parallel import DataParallel
from shardtrain.sharding.replica_share import ReplicaShare
from shardtrain.sharding.shards import LocalRows, local_rows
from shardtrain.sharding.weights import Weights
from shardtrain.training import eight_bit


def schedule(config: TrainConfig, total_steps: int, peak: float) -> Callable[[int], float]:
    """diffusers' learning-rate curve as a function of the number of finished updates. It has no state to save."""
    scheduler = get_scheduler(
        config.lr_scheduler,
        torch.optim.SGD([torch.empty(0)], lr=peak),
        num_warmup_steps=config.lr_warmup_steps,
        num_training_steps=total_steps,
        num_cycles=config.lr_num_cycles,
        power=config.lr_power,
    )
    return scheduler.lr_lambdas[0]


class Optimizer:
    def __init__(
        self, weights: DataParallel, share: ReplicaShare, method: Method, global_batch: int, total_steps: int
    ) -> None:
        config = method.config
        self._weights = weights
        # On the host a step is dearer than a broadcast, so there each replica updates only its share.
        self._share = share if config.cpu_offload else None
        self._shards = {name: weights.shards[name] for name in (share.names if self._share else weights.shards)}
        by_component: dict[str, list[torch.Tensor]] = {name.partition(".")[0]: [] for name in weights.shards}
        for name, shard in self._shards.items():
            by_component[name.partition(".")[0]].append(shard)
        groups: list[Any] = [
            {"params": members, **method.optimizer_options(name)} for name, members in by_component.items()
        ]
        self._peaks = [group["lr"] * (global_batch if config.scale_lr else 1) for group in groups]
        self._schedule = schedule(config, total_steps, self._peaks[0])
        self._in_8_bits = config.use_8bit_adam
        betas = (config.adam_beta1, config.adam_beta2)
        if self._in_8_bits:
            from torchao.optim import AdamW8bit

            self._adam = AdamW8bit(groups, betas=betas, eps=config.adam_epsilon)
        else:
            self._adam = torch.optim.AdamW(groups, betas=betas, eps=config.adam_epsilon, fused=True)

    def learning_rate(self, finished_steps: int) -> float:
        """That of the first component that trains."""
        return self._peaks[0] * self._schedule(finished_steps)

    def step(self, gradients: dict[str, torch.Tensor], factor: float, finished_steps: int) -> None:
        """Apply `gradients` times `factor`. Every rank must call this."""
        if factor != 1 and self._shards:
            scale_all([gradients[name] for name in self._shards], factor)
        for name, shard in self._shards.items():
            shard.grad = gradients[name]
        for group, peak in zip(self._adam.param_groups, self._peaks, strict=True):
            rate = peak * self._schedule(finished_steps)
            # torchao compiles its update, and would compile it again for each new number.
            group["lr"] = torch.tensor(rate) if self._in_8_bits else rate
        self._adam.step()
        for shard in self._shards.values():
            shard.grad = None
        if self._share:
            self._share.broadcast(self._weights.shards)

    def state(self) -> dict[str, LocalRows]:
        parts = {}
        for name, shard in self._shards.items():
            rows = LocalRows.of(self._weights.parameters[name])
            for key, tensor in self._adam.state.get(shard, {}).items():
                part = LocalRows.of(tensor) if key == "step" else replace(rows, rows=tensor)
                part, stored = self._share.owned(part) if self._share else part, f"{name}.{key}"
                parts.update(eight_bit.stored_parts(stored, part) if eight_bit.is_quantized(tensor) else {stored: part})
        return parts

    def restore(self, stored: Weights) -> None:
        for name, shard in self._shards.items():
            if f"{name}.step" not in stored:
                continue
            rows, state = local_rows(self._weights.parameters[name]), self._adam.state[shard]
            step_device = "cpu" if self._in_8_bits else shard.device
            state["step"] = stored[f"{name}.step"].whole().to(step_device, torch.float32, copy=True)
            for key in ("exp_avg", "exp_avg_sq"):
                if self._in_8_bits:
                    state[key] = new_8bit_moment(self._adam, shard, signed=key == "exp_avg")
                else:
                    state[key] = torch.empty_like(shard)
                if eight_bit.is_quantized(state[key]):
                    eight_bit.restore(f"{name}.{key}", state[key], rows, stored)
                else:
                    state[key].copy_(stored[f"{name}.{key}"].read(rows))
