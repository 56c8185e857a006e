"""AdamW on sharded weights, its schedule, and its state by name."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from diffusers.optimization import get_scheduler
from torch import nn

from shardtrain.config.schema import TrainConfig
from shardtrain.methods.method import Method
from shardtrain.runtime.private import new_8bit_moment
from shardtrain.sharding.shards import LocalRows, local, local_rows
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
        self, parameters: dict[str, nn.Parameter], method: Method, global_batch: int, total_steps: int
    ) -> None:
        config = method.config
        self.parameters = parameters
        # Adam is elementwise, so it works on the plain shards, and spares DTensor's dispatch for each of them.
        self._shards = {name: local(parameter) for name, parameter in parameters.items()}
        by_component: dict[str, list[torch.Tensor]] = {}
        for name, shard in self._shards.items():
            by_component.setdefault(name.partition(".")[0], []).append(shard)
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

    def gradients(self) -> list[torch.Tensor]:
        """This rank's shards of them, which `step` will apply. Zeros for a parameter that the loss does not reach.

        FSDP gives it zeros or nothing, depending on where the units end, and weight decay would follow that.
        """
        gradients = []
        for name, parameter in self.parameters.items():
            shard = self._shards[name]
            shard.data = local(parameter)  # FSDP may move a shard when it first runs, to pad or to pin it.
            shard.grad = torch.zeros_like(shard) if parameter.grad is None else local(parameter.grad)
            gradients.append(shard.grad)
        return gradients

    def step(self, finished_steps: int) -> None:
        for group, peak in zip(self._adam.param_groups, self._peaks, strict=True):
            rate = peak * self._schedule(finished_steps)
            # torchao compiles its update, and would compile it again for each new number.
            group["lr"] = torch.tensor(rate) if self._in_8_bits else rate
        self._adam.step()

    def zero_grad(self) -> None:
        for tensor in (*self.parameters.values(), *self._shards.values()):
            tensor.grad = None

    def state(self) -> dict[str, LocalRows]:
        parts = {}
        for name, parameter in self.parameters.items():
            for key, tensor in self._adam.state.get(self._shards[name], {}).items():
                part = LocalRows.of(tensor) if key == "step" else replace(LocalRows.of(parameter), rows=tensor)
                stored = f"{name}.{key}"
                parts.update(eight_bit.stored_parts(stored, part) if eight_bit.is_quantized(tensor) else {stored: part})
        return parts

    def restore(self, stored: Weights) -> None:
        for name, parameter in self.parameters.items():
            if f"{name}.step" not in stored:
                continue
            shard, rows = self._shards[name], local_rows(parameter)
            state = self._adam.state[shard]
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

    def release(self) -> None:
        for holder in (self.parameters, self._shards, self._adam.state, self._adam.param_groups):
            holder.clear()
