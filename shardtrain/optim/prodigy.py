"""Prodigy (Mishchenko and Defazio, 2023), which is Adam with a step size that it estimates itself.

The packaged step would estimate it from each rank's own rows, and waits for the device twice for each tensor.
"""

from collections.abc import Mapping
from typing import Any

import torch

from shardtrain.config.groups.optimizers import AdamSettings, ProdigySettings, WeightDecaySettings
from shardtrain.config.schema import TrainConfig
from shardtrain.optim.adamw import AdamW
from shardtrain.optim.lists import ParameterList, in_lists
from shardtrain.optim.optimizer import Optimizer, Parameter
from shardtrain.utils import foreach
from shardtrain.utils.log import log

# The first estimate of the distance to the solution, which can only grow.
_FIRST_DISTANCE = 1e-6
_LOWEST_USUAL_RATE = 0.1


class Prodigy(Optimizer):
    name = "prodigy"
    settings_groups = (WeightDecaySettings, AdamSettings, ProdigySettings)
    defaults = {"learning_rate": 1.0}
    like_weights = ("exp_avg", "exp_avg_sq", "gradient_sum", "start")
    # Only the first parameter has these, and they hold for all.
    scalars = ("step", "distance", "numerator")
    is_elementwise = False

    @classmethod
    def check_settings(cls, config: TrainConfig) -> None:
        if config.learning_rate <= _LOWEST_USUAL_RATE:
            log.warning(f"Prodigy multiplies its own step size by --learning_rate {config.learning_rate:g}: 1 is usual")

    def build(self, groups: list[dict[str, Any]], config: TrainConfig) -> torch.optim.Optimizer:
        self._settings = config.of(ProdigySettings)
        return torch.optim.Optimizer(groups, AdamW.options(config))

    def update(self) -> None:
        first_group = self.inner.param_groups[0]
        if not (rate := first_group["lr"]):
            return
        is_new, parameters = not self.inner.state, list(self.parameters())
        if is_new:
            self._start(parameters)
        shared, settings, (beta1, beta2) = parameters[0].state, self._settings, first_group["betas"]
        beta3 = beta2**0.5 if settings.prodigy_beta3 is None else settings.prodigy_beta3
        distance, step = shared["distance"], shared["step"].double() + 1
        correction = (1 - beta2**step).sqrt() / (1 - beta1**step) if settings.prodigy_use_bias_correction else 1
        step_size = (distance * rate * correction).float()

        # Both sums are in units of the first distance, or fp32 could not hold their terms.
        weight = distance / _FIRST_DISTANCE
        sum_weight = weight * (distance if settings.prodigy_safeguard_warmup else step_size)
        lists = in_lists(parameters)
        terms = [self._accumulate(each, distance, sum_weight, beta3) for each in lists]
        progress, denominator = self.sum_over_shards(torch.stack(terms).sum(dim=0, dtype=torch.float64))
        numerator = beta3 * shared["numerator"] + weight * step_size * progress

        # Until there is a gradient, nothing happens. Asking whether there is one would be a wait for the device.
        has_begun = denominator > 0
        distance.copy_(torch.where(has_begun, numerator / denominator, 0).clamp(min=distance))
        shared["numerator"].copy_(numerator)
        shared["step"] += has_begun
        backwards, epsilon = -step_size * has_begun, distance * first_group["eps"]
        for each in lists:
            directions = each.gradients  # They are not needed again, and lend their memory.
            roots = foreach.sqrt(each.state("exp_avg_sq"))
            foreach.add_(roots, epsilon, alpha=1)  # Without alpha, torch would read `epsilon` on the host.
            foreach.copy_(directions, each.state("exp_avg"))
            foreach.div_(directions, roots)
            if settings.prodigy_decouple:
                foreach.add_(directions, each.shards, alpha=each[0].group["weight_decay"])
            foreach.mul_(directions, backwards)
            foreach.add_(each.shards, directions)

    def metrics(self) -> Mapping[str, torch.Tensor | float]:
        distances = (state["distance"] for state in self.inner.state.values() if "distance" in state)
        return {"prodigy_step_size": next(distances, _FIRST_DISTANCE)}

    def _start(self, parameters: list[Parameter]) -> None:
        for each in parameters:
            each.state["start"].copy_(each.shard)
            for key in () if each is parameters[0] else self.scalars:
                del each.state[key]
        parameters[0].state["distance"].fill_(_FIRST_DISTANCE)

    def _accumulate(
        self, parameters: ParameterList, distance: torch.Tensor, sum_weight: torch.Tensor, beta3: float
    ) -> torch.Tensor:
        """Update the averages, and return the parameters' terms of the distance's numerator and denominator."""
        shards, gradients, group = parameters.shards, parameters.gradients, parameters[0].group
        sums, squares = parameters.state("gradient_sum"), parameters.state("exp_avg_sq")
        if not self._settings.prodigy_decouple:
            foreach.add_(gradients, shards, alpha=group["weight_decay"])
        flat = gradients[0].new_empty(sum(map(torch.numel, gradients)))
        scratch = foreach.views_like(flat, gradients)
        foreach.copy_(scratch, parameters.state("start"))
        foreach.add_(scratch, shards, alpha=-1)
        foreach.mul_(scratch, gradients)
        progress = flat.sum()

        foreach.copy_(scratch, gradients)
        flat *= sum_weight
        foreach.add_(scratch, sums, alpha=beta3)
        foreach.copy_(sums, scratch)
        foreach.mul_(gradients, distance)
        foreach.lerp_(parameters.state("exp_avg"), gradients, 1 - group["betas"][0])
        foreach.mul_(squares, group["betas"][1])
        foreach.addcmul_(squares, gradients, gradients, value=1 - group["betas"][1])
        return torch.stack([progress, flat.abs_().sum()])
