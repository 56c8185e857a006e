"""Filling a meta model, each rank reading only its own rows."""

import re
from collections.abc import Callable, Container

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardtrain.distributed.device import is_host
from shardtrain.sharding.quantization.convert import packed_sources, quantized_layers
from shardtrain.sharding.shards import laid_out_like, local, local_rows
from shardtrain.sharding.unwrapping import is_diffusers_model
from shardtrain.sharding.weights.blueprint import Blueprint
from shardtrain.sharding.weights.lazy import LazyTensor
from shardtrain.utils.heartbeat import note_progress
from shardtrain.utils.torch_internals import fp32_patterns


def set_storage_dtypes(
    model: nn.Module, *, frozen: torch.dtype, trainable: torch.dtype = torch.float32, fixed: Container[int] = ()
) -> None:
    """Cast as `from_pretrained` does: the state dict, but not the tables that a constructor computes.

    Frozen tensors whose ids are in `fixed` keep their dtype.
    """
    state = model.state_dict(keep_vars=True)
    trains_whole = all(parameter.requires_grad for parameter in model.parameters())
    for name, tensor in state.items():
        if not tensor.is_floating_point() or (id(tensor) in fixed and not tensor.requires_grad):
            continue
        dtype = trainable if tensor.requires_grad or trains_whole else frozen
        # An FSDP unit trains in one dtype, so what trains is exempt only from fp16, in which it would overflow.
        if _stays_in_fp32(model, name, dtype) and (dtype == torch.float16 or not tensor.requires_grad):
            dtype = torch.float32
        tensor.data = tensor.data.to(dtype)
    for name, layer in quantized_layers(model).items():
        layer.weight_dtype = torch.float32 if _stays_in_fp32(model, f"{name}.weight", frozen) else frozen


def _stays_in_fp32(model: nn.Module, name: str, dtype: torch.dtype) -> bool:
    """Apply each library's rule: diffusers matches whole parts of a name. transformers searches, by dtype."""
    if is_diffusers_model(model):
        return any(part in name.split(".") for part in fp32_patterns(model))
    patterns = fp32_patterns(model, strict=True) if dtype in (torch.float16, torch.bfloat16) else []
    patterns += fp32_patterns(model) if dtype == torch.float16 else []
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def materialize(blueprint: Blueprint, device: torch.device, *, cpu_offload: bool = False) -> None:
    """Give the blueprint's model its weights, whether or not it has been sharded."""
    weights = blueprint.weights | packed_sources(blueprint.model, blueprint.weights, device)

    def read(name: str, empty: torch.Tensor) -> torch.Tensor:
        if name not in weights and not empty.is_meta:
            return empty
        source, is_shard = weights[name], isinstance(empty, DTensor)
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
