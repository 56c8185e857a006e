"""This is AdamW, with its moments in fp32 or in 8 bits."""

from importlib.util import find_spec
from typing import Any

import torch

from shardtrain.config.optimizer_settings import AdamWSettings
from shardtrain.config.schema import TrainConfig
from shardtrain.optim import eight_bit
from shardtrain.optim.optimizer import Optimizer, StateBytes
from shardtrain.sharding.lazy_weights import Weights
from shardtrain.sharding.shards import LocalRows
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.torch_internals import new_8bit_moment


class AdamW(Optimizer):
    name = "adamw"
    settings_groups = (AdamWSettings,)
    state_shapes = {"step": "scalar", "exp_avg": "rows", "exp_avg_sq": "rows"}
    is_elementwise = True

    @classmethod
    def check_installed(cls, config: TrainConfig) -> None:
        if config.of(AdamWSettings).use_8bit_adam and find_spec("torchao") is None:
            raise ShardtrainError("--use_8bit_adam needs torchao: pip install torchao")

    @classmethod
    def state_bytes(cls, config: TrainConfig, shard_shape: torch.Size) -> StateBytes:
        size = super().state_bytes(config, shard_shape)
        if config.of(AdamWSettings).use_8bit_adam:
            return size._replace(held=2 * eight_bit.moment_bytes(shard_shape.numel()))
        return size

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        settings = self._config.of(AdamWSettings)
        self._in_8_bits = settings.use_8bit_adam
        options: dict[str, Any] = {
            "betas": (settings.adam_beta1, settings.adam_beta2),
            "eps": settings.adam_epsilon,
            "weight_decay": settings.adam_weight_decay,
        }
        if self._in_8_bits:
            from torchao.optim import AdamW8bit

            return AdamW8bit(groups, **options)
        return torch.optim.AdamW(groups, **options, fused=True)

    def update(self, rates: list[Any], sums: torch.Tensor | None) -> None:
        # torchao compiles its update, and would compile it again for each new number.
        super().update([torch.tensor(rate) if self._in_8_bits else rate for rate in rates], sums)

    def stored_parts(self, name: str, part: LocalRows) -> dict[str, LocalRows]:
        return eight_bit.stored_parts(name, part) if eight_bit.is_quantized(part.rows) else {name: part}

    def restored(self, name: str, key: str, shard: torch.Tensor, rows: slice, stored: Weights) -> torch.Tensor:
        if self._in_8_bits and key == "step":
            return stored[f"{name}.{key}"].whole().to(torch.float32, copy=True)  # torchao counts on the host.
        if self._in_8_bits and eight_bit.is_quantized(
            moment := new_8bit_moment(self.inner, shard, signed=key == "exp_avg")
        ):
            eight_bit.restore(f"{name}.{key}", moment, rows, stored)
            return moment
        return super().restored(name, key, shard, rows, stored)
