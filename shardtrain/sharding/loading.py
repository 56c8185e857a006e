"""This module fills a meta model, each rank reading only its own rows."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardtrain.distributed.device import is_host
from shardtrain.distributed.world import join
from shardtrain.sharding.blueprint import Blueprint, pretrained_blueprint
from shardtrain.sharding.lazy_weights import LazyTensor
from shardtrain.sharding.shards import laid_out_like, local, local_rows
from shardtrain.sharding.wrap import shard
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.model_location import ModelLocation

Model = TypeVar("Model", bound=nn.Module)


def load_sharded(
    model_class: type[Model],
    name_or_path: str | os.PathLike[str],
    *,
    subfolder: str = "",
    revision: str | None = None,
    variant: str | None = None,
    cache_dir: str | None = None,
    dtype: torch.dtype = torch.float32,
    trainable: bool = True,
    **shard_options: Any,
) -> Model:
    """Do what `shard(model_class.from_pretrained(...))` does, without any rank ever holding the whole model.

    Every rank calls this. The model is in eval mode, as `from_pretrained` leaves it.
    """
    world = join()
    location = ModelLocation(os.fspath(name_or_path), subfolder, revision, variant, cache_dir)
    with world.channel.together():
        blueprint = pretrained_blueprint(model_class, location)
        if variant and not location.has_variant():
            raise ShardtrainError(f'{location}: has no weights of the variant "{variant}"')
    if not trainable:
        blueprint.model.requires_grad_(False)
    set_storage_dtypes(blueprint.model, frozen=dtype, trainable=dtype)
    shard(blueprint.model, **shard_options)
    with world.channel.together():
        materialize(blueprint, world.device, cpu_offload=shard_options.get("cpu_offload", False))
    return blueprint.model


def set_storage_dtypes(model: nn.Module, *, frozen: torch.dtype, trainable: torch.dtype = torch.float32) -> None:
    """Cast as `from_pretrained` does: the state dict, but not the tables that a constructor computes."""
    state = model.state_dict(keep_vars=True)
    trains_whole = all(parameter.requires_grad for parameter in model.parameters())
    # Layers that overflow in fp16, such as T5's last feed-forward projection.
    overflowing = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, tensor in state.items():
        dtype = trainable if tensor.requires_grad or trains_whole else frozen
        if dtype == torch.float16 and overflowing.intersection(name.split(".")):
            dtype = torch.float32
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)


def materialize(blueprint: Blueprint, device: torch.device, *, cpu_offload: bool = False) -> None:
    """Give the blueprint's model its weights, whether or not it has been sharded."""

    def read(name: str, empty: torch.Tensor) -> torch.Tensor:
        if name not in blueprint.weights and not empty.is_meta:
            return empty
        source, is_shard = blueprint.weights[name], isinstance(empty, DTensor)
        # On the CPU, a whole frozen weight can stay in the mapped file. A slice would keep its whole source alive.
        private = is_shard or empty.requires_grad
        if source.mapped is not None and is_host(device) and not private:
            return source.mapped.to(empty.dtype)
        rows = source.read(local_rows(empty))
        return rows.to("cpu" if cpu_offload and is_shard else device, empty.dtype, copy=private).contiguous()

    assign(blueprint.model, read, device)


def assign(model: nn.Module, rows_of: Callable[[str, torch.Tensor], torch.Tensor], device: torch.device) -> None:
    """Replace each tensor of the state dict by one that holds `rows_of(name, tensor)`. Tied weights stay tied."""
    replacements: dict[int, torch.Tensor] = {}
    state = {}
    for name, empty in model.state_dict(keep_vars=True).items():
        note_progress()
        if id(empty) not in replacements:
            tensor = laid_out_like(rows_of(name, empty), empty)
            is_parameter = isinstance(empty, nn.Parameter)
            replacements[id(empty)] = nn.Parameter(tensor, empty.requires_grad) if is_parameter else tensor
        state[name] = replacements[id(empty)]
    model.load_state_dict(state, assign=True)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


def overwrite(tensor: torch.Tensor, source: LazyTensor) -> None:
    local(tensor).copy_(source.read(local_rows(tensor)))
