"""An exponential moving average of the weights. Each rank averages its own shards, with no communication."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from diffusers.training_utils import EMAModel
from torch import nn

from shardtrain.config.schema import TrainConfig
from shardtrain.runtime.private import lerp_all
from shardtrain.sharding.shards import LocalRows, local, local_rows
from shardtrain.sharding.weights import Weights


class Ema:
    def __init__(self, parameters: dict[str, nn.Parameter], config: TrainConfig) -> None:
        self._parameters = parameters
        self._offloaded = config.offload_ema and not config.cpu_offload
        self._averages = {
            name: local(parameter).to("cpu" if config.offload_ema else None, copy=True)
            for name, parameter in parameters.items()
        }
        # With no parameters: it is here for its decay curve, its step count and its settings.
        self._stock = EMAModel(
            [],
            decay=config.ema_max_decay,
            update_after_step=config.ema_update_after_step,
            use_ema_warmup=config.ema_warmup,
            inv_gamma=config.ema_inv_gamma,
            power=config.ema_power,
        )

    def update(self) -> None:
        self._stock.optimization_step += 1
        weight = 1 - self._stock.get_decay(self._stock.optimization_step)
        averages, live = list(self._averages.values()), [local(p) for p in self._parameters.values()]
        if self._offloaded:
            for average, current in zip(averages, live, strict=True):
                average.lerp_(current.cpu(), weight)
        else:
            lerp_all(averages, live, weight)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the averages in the models for a block. They trade places with the weights, so it costs no memory."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for name, parameter in self._parameters.items():
            held = local(parameter).clone()
            local(parameter).copy_(self._averages[name])
            self._averages[name].copy_(held)

    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in self._stock.state_dict().items() if key != "shadow_params"}

    def state(self) -> dict[str, LocalRows]:
        return {name: replace(LocalRows.of(p), rows=self._averages[name]) for name, p in self._parameters.items()}

    def restore(self, stored: Weights, steps: int) -> None:
        self._stock.optimization_step = steps
        for name, parameter in self._parameters.items():
            self._averages[name].copy_(stored[name].read(local_rows(parameter)))
