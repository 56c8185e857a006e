"""Matching the unnamed tensors of diffusers' `EMAModel` with a model's parameters."""

from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardtrain.distributed.world import World
from shardtrain.library.guards import parameters_of
from shardtrain.sharding.shards import local
from shardtrain.sharding.unwrapping import stock_parameters
from shardtrain.utils.errors import ShardtrainError


def match_averages(ema: Any, model: nn.Module, optimizer: Any, claimed: set[int], world: World) -> dict[str, int]:
    """Return the place in `ema.shadow_params` of each parameter that is averaged. Every rank must call this.

    The places in `claimed` are those of other models.
    """
    shadows, parameters = ema.shadow_params, stock_parameters(model)
    names = {id(parameter): name for name, parameter in parameters.items()}
    orders = [
        list(parameters),
        [name for name, parameter in parameters.items() if parameter.requires_grad],
        [names[id(parameter)] for parameter in parameters_of(optimizer) if id(parameter) in names],
    ]
    layouts, fitting = [_layout(shadow) for shadow in shadows], []
    for order in filter(None, orders):
        wanted = [_layout(parameters[name]) for name in order]
        for start in range(len(shadows) - len(order) + 1):
            places = range(start, start + len(order))
            if layouts[start : places.stop] == wanted and claimed.isdisjoint(places):
                fitting.append(dict(zip(order, places, strict=True)))
    if not fitting:
        raise ShardtrainError(
            f"the EMA's {len(shadows)} tensors do not match the parameters of {type(model).__name__}: build it after "
            "sharding, from `model.parameters()` or from those that require a gradient"
        )
    if all(match == fitting[0] for match in fitting):
        return fitting[0]
    # Shapes cannot tell twin models apart, but a new EMA still has the values of its own.
    for match in fitting:
        is_copy = all(_is_copy(shadows[place], parameters[name]) for name, place in match.items())
        if not world.channel.any(not is_copy):
            return match
    raise ShardtrainError(
        f"the EMA's tensors match the parameters of {type(model).__name__} in several ways: "
        "call `register_state_hooks` before the first update"
    )


def _layout(tensor: torch.Tensor) -> tuple[torch.Size, bool]:
    return tensor.shape, isinstance(tensor, DTensor)


def _is_copy(shadow: torch.Tensor, parameter: torch.Tensor) -> bool:
    rows = local(shadow)
    return torch.equal(rows, local(parameter).to(rows))
