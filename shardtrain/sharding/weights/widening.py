"""Widening a model's input layer with zeros, so that it starts out computing what it did."""

import torch
from torch import nn
from torch.nn.functional import pad

from shardtrain.sharding.weights.blueprint import Blueprint
from shardtrain.sharding.weights.lazy import LazyTensor


def widen(blueprint: Blueprint, name: str, channels: int) -> None:
    """Give a denoiser's first layer so many input channels, of which the new ones come last."""
    model, layer = blueprint.model, blueprint.model.get_submodule(name)
    outputs, before, *kernel = layer.weight.shape
    shape = (outputs, channels, *kernel)
    layer.weight = nn.Parameter(torch.empty(shape, dtype=layer.weight.dtype, device="meta"), requires_grad=False)
    setattr(layer, "in_channels" if kernel else "in_features", channels)
    model.register_to_config(in_channels=channels, out_channels=model.config.out_channels or before)
    if narrow := blueprint.weights.get(f"{name}.weight"):
        margins = (*[0, 0] * len(kernel), 0, channels - before)
        blueprint.weights[f"{name}.weight"] = LazyTensor(shape, lambda rows: pad(narrow.read(rows), margins))
