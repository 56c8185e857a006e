"""AdamW, with its moments in fp32 or in 8 bits."""

from importlib.util import find_spec
from typing import Any

import torch
from torch.optim.adamw import adamw

from shardtrain.config.groups.optimizers import AdamSettings, EightBitSettings, WeightDecaySettings
from shardtrain.config.schema import TrainConfig
from shardtrain.optim import eight_bit
from shardtrain.optim.lists import ParameterList
from shardtrain.optim.optimizer import Optimizer, StateBytes
from shardtrain.sharding.shards import LocalRows
from shardtrain.sharding.weights.lazy import Weights
from shardtrain.utils.errors import ShardtrainError


class AdamW(Optimizer):
    name = "adamw"
    settings_groups = (WeightDecaySettings, AdamSettings, EightBitSettings)
    like_weights = ("exp_avg", "exp_avg_sq")
    scalars = ("step",)
    is_elementwise = True

    @staticmethod
    def options(config: TrainConfig) -> dict[str, Any]:
        """Return the run's betas, epsilon and weight decay, as arguments of torch's AdamW."""
        settings, decay = config.of(AdamSettings), config.of(WeightDecaySettings).adam_weight_decay
        return {
            "betas": (settings.adam_beta1, settings.adam_beta2),
            "eps": settings.adam_epsilon,
            "weight_decay": decay,
        }

    @classmethod
    def check_settings(cls, config: TrainConfig) -> None:
        if config.of(EightBitSettings).use_8bit_adam and find_spec("torchao") is None:
            raise ShardtrainError("--use_8bit_adam needs torchao: pip install torchao")

    @classmethod
    def state_bytes(cls, config: TrainConfig, name: str, shard_shape: torch.Size) -> StateBytes:
        size = super().state_bytes(config, name, shard_shape)
        if config.of(EightBitSettings).use_8bit_adam:
            return size._replace(held=2 * eight_bit.moment_bytes(shard_shape.numel()))
        return size

    def build(self, groups: list[dict[str, Any]], config: TrainConfig) -> torch.optim.Optimizer:
        self._in_8_bits = config.of(EightBitSettings).use_8bit_adam
        self._lists: list[tuple[dict[str, Any], Any, list[Any]]] = []
        if self._in_8_bits:
            from torchao.optim import AdamW8bit

            return AdamW8bit(groups, **self.options(config))
        return torch.optim.AdamW(groups, **self.options(config), fused=True)

    def update(self) -> None:
        if self._in_8_bits:
            # torchao compiles its update, and would compile it again for each new number.
            for group in self.inner.param_groups:
                group["lr"] = torch.tensor(group["lr"])
            self.inner.step()
            return
        # torch's `step` would collect these lists anew each time, while the device waits.
        self._lists = self._lists or [
            (each[0].group, each.shards, [each.state(key) for key in (*self.like_weights, "step")])
            for each in ParameterList.by_group(self.parameters())
        ]
        for group, shards, (averages, squares, steps) in self._lists:
            (beta1, beta2), gradients = group["betas"], [shard.grad for shard in shards]
            options = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize", "fused")}
            adamw(shards, gradients, averages, squares, [], steps, beta1=beta1, beta2=beta2, **options)

    def stored_parts(self, name: str, part: LocalRows) -> dict[str, LocalRows]:
        return eight_bit.stored_parts(name, part) if eight_bit.is_quantized(part.rows) else {name: part}

    def restored(self, name: str, key: str, shard: torch.Tensor, rows: slice, stored: Weights) -> torch.Tensor:
        is_moment = self._in_8_bits and key in self.like_weights
        moment = eight_bit.restored(f"{name}.{key}", self.inner, shard, rows, stored) if is_moment else None
        return super().restored(name, key, shard, rows, stored) if moment is None else moment

    def counts_on_host(self) -> bool:
        return self._in_8_bits
