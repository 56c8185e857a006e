"""A stock model, seen through whatever has wrapped it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from shardtrain.sharding.fsdp.wrap import reshard
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.torch_internals import holds_flat_parameter, named_children, own_state, unwrapped


@contextmanager
def stock_state(model: nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    """Yield the model's own tensors under their stock keys, valid for the block. FSDP2's are still sharded.

    Every rank must call this under FSDP1, which can only gather all of a model at once.
    """
    reshard(model)
    if holds_flat_parameter(model):
        raise ShardtrainError(
            f"this {type(model).__name__} was taken out of its FSDP1 wrapper, which has its weights: "
            "pass what `accelerator.prepare` returned, not what `unwrap_model` did"
        )
    is_fsdp1 = FullyShardedDataParallel.fsdp_modules(model)
    with FullyShardedDataParallel.summon_full_params(model, writeback=False) if is_fsdp1 else nullcontext():
        yield stock_tensors(model)


def stock_modules(model: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield what `named_modules` would if there were no wrappers."""
    module = unwrapped(model)
    yield name, module
    for child_name, child in named_children(module):
        yield from stock_modules(child, f"{name}.{child_name}".lstrip("."))


def stock_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return `model.parameters()`, in that order, each under the first of its stock keys."""
    names = {id(tensor): name for name, tensor in reversed(stock_tensors(model).items())}
    return {names[id(parameter)]: parameter for parameter in model.parameters()}


def is_diffusers_model(model: nn.Module) -> bool:
    """Tell a diffusers model from one of transformers'."""
    return hasattr(unwrapped(model), "to_json_string")


def stock_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensors that the model holds at this moment, under their stock keys."""
    return {
        f"{prefix}.{name}".lstrip("."): tensor
        for prefix, module in stock_modules(model)
        for name, tensor in own_state(module).items()
    }
