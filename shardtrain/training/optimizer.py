"""AdamW on sharded weights, its schedule, and its state by name."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.optimization import get_scheduler
from torch import nn

from shardtrain.config.schema import TrainConfig
from shardtrain.methods.method import Method
from shardtrain.runtime.private import new_8bit_moment
from shardtrain.sharding.loading import overwrite
from shardtrain.sharding.shards import LocalRows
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
        by_component: dict[str, list[nn.Parameter]] = {}
        for name, parameter in parameters.items():
            by_component.setdefault(name.partition(".")[0], []).append(parameter)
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
        """Zeros for a parameter that the loss does not reach.

        FSDP gives it zeros or nothing, depending on where the units end, and weight decay would follow that.
        """
        for parameter in self.parameters.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter, requires_grad=False)
        return [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]

    def step(self, finished_steps: int) -> None:
        for group, peak in zip(self._adam.param_groups, self._peaks, strict=True):
            rate = peak * self._schedule(finished_steps)
            # torchao compiles its update, and would compile it again for each new number.
            group["lr"] = torch.tensor(rate) if self._in_8_bits else rate
        self._adam.step()

    def zero_grad(self) -> None:
        self._adam.zero_grad()

    def state(self) -> dict[str, LocalRows]:
        parts = {}
        for name, parameter in self.parameters.items():
            for key, tensor in self._adam.state.get(parameter, {}).items():
                if eight_bit.is_quantized(tensor):
                    parts.update(eight_bit.stored_parts(f"{name}.{key}", tensor))
                else:
                    parts[f"{name}.{key}"] = LocalRows.of(tensor)
        return parts

    def restore(self, stored: Weights) -> None:
        for name, parameter in self.parameters.items():
            if f"{name}.step" not in stored:
                continue
            state = self._adam.state[parameter]
            step_device = "cpu" if self._in_8_bits else parameter.device
            state["step"] = stored[f"{name}.step"].whole().to(step_device, torch.float32, copy=True)
            for key in ("exp_avg", "exp_avg_sq"):
                if self._in_8_bits:
                    state[key] = new_8bit_moment(self._adam, parameter, signed=key == "exp_avg")
                else:
                    state[key] = torch.zeros_like(parameter, requires_grad=False)
                if eight_bit.is_quantized(state[key]):
                    eight_bit.restore(f"{name}.{key}", state[key], stored)
                else:
                    overwrite(state[key], stored[f"{name}.{key}"])

    def release(self) -> None:
        self.parameters.clear()
        self._adam.state.clear()
        self._adam.param_groups.clear()
