"""This is Adafactor (Shazeer and Stern, 2018), as diffusers' scripts set up transformers': a given rate, no momentum.

It keeps a matrix's second moment as the means of its rows and of its columns. The packaged step takes whole tensors.
"""

from typing import Any

import torch

from shardtrain.config.optimizer_settings import WeightDecaySettings
from shardtrain.config.schema import TrainConfig
from shardtrain.optim.optimizer import Optimizer, Parameter, StateEntry

_EPSILON, _DECAY_EXPONENT = 1e-30, -0.8


class Adafactor(Optimizer):
    name = "adafactor"
    settings_groups = (WeightDecaySettings,)
    is_elementwise = False

    @classmethod
    def state_of(cls, name: str, shape: torch.Size) -> dict[str, StateEntry]:
        if len(shape) < 2:
            return {"step": StateEntry(), "exp_avg_sq": StateEntry(shape, is_sharded=True)}
        # A convolution is a stack of small matrices, none of which spans ranks.
        columns = StateEntry((*shape[:-2], shape[-1]), is_sharded=len(shape) > 2)
        return {"step": StateEntry(), "row_means": StateEntry(shape[:-1], is_sharded=True), "column_means": columns}

    def build(self, groups: list[dict[str, Any]], config: TrainConfig) -> torch.optim.Optimizer:
        return torch.optim.Optimizer(groups, {"weight_decay": config.of(WeightDecaySettings).adam_weight_decay})

    def update(self) -> None:
        parameters = list(self.parameters())
        weight = (parameters[0].state["step"] + 1) ** _DECAY_EXPONENT
        column_means = {each.name: means for each in parameters if (means := _accumulate(each, weight)) is not None}
        if matrices := [each.name for each in parameters if each.shard.ndim == 2]:
            totals = self.sum_over_shards(torch.cat([column_means[name] for name in matrices]))
            column_means.update(
                zip(matrices, totals.split([len(column_means[name]) for name in matrices]), strict=True)
            )
        for each in parameters:
            _normalize(each, column_means.get(each.name), weight)
        squares = self.sum_over_shards(torch.stack([each.gradient.square().sum() for each in parameters]))
        for (_, shape, shard, direction, _, group), square in zip(parameters, squares, strict=True):
            # An update whose root mean square is over one is scaled down to that.
            direction /= (square / shape.numel()).sqrt().clamp(min=1)
            shard.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])


def _accumulate(parameter: Parameter, weight: torch.Tensor) -> torch.Tensor | None:
    """Update what needs no other rank, and return this rank's terms of the new column means."""
    state, squares = parameter.state, parameter.gradient.square().add_(_EPSILON)
    state["step"] += 1
    if squares.ndim < 2:
        state["exp_avg_sq"].lerp_(squares, weight)
        return None
    state["row_means"].lerp_(squares.mean(dim=-1), weight)
    return squares.sum(dim=-2) / parameter.whole_shape[-2]


def _normalize(parameter: Parameter, column_means: torch.Tensor | None, weight: torch.Tensor) -> None:
    """Divide the gradient by the root of its second moment."""
    state, gradient = parameter.state, parameter.gradient
    if column_means is None:
        gradient /= state["exp_avg_sq"].sqrt()
        return
    columns = state["column_means"].lerp_(column_means, weight)
    # The mean of all squares is that of the column means too, and those are whole on every rank.
    gradient /= (state["row_means"] / columns.mean(dim=-1, keepdim=True)).sqrt().unsqueeze(-1)
    gradient /= columns.sqrt().unsqueeze(-2)
