"""A model on the meta device goes through these transforms, in this order, before it gets its weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shardtrain.distributed.context_group import ContextGroup
from shardtrain.sharding.compiling import compile_blocks
from shardtrain.sharding.context_parallel import divide_tokens
from shardtrain.sharding.loading import set_storage_dtypes
from shardtrain.sharding.recompute import checkpoint_activations
from shardtrain.sharding.shards import trains
from shardtrain.sharding.wrap import shard


@dataclass(frozen=True)
class Placement:
    """This says what each transform is to do with one model."""

    frozen_dtype: torch.dtype
    recompute: str = "off"
    compile: bool = False
    # The ranks among which the model's tokens are divided, if they are.
    context: ContextGroup | None = None
    # The arguments of `shard`. A model with none stays whole.
    shard_options: dict[str, Any] = field(default_factory=dict)


def _set_storage(model: nn.Module, placement: Placement) -> None:
    set_storage_dtypes(model, frozen=placement.frozen_dtype)
    model.train(trains(model))


def _recompute(model: nn.Module, placement: Placement) -> None:
    checkpoint_activations(model, placement.recompute)


def _compile(model: nn.Module, placement: Placement) -> None:
    if placement.compile:
        compile_blocks(model)


def _divide(model: nn.Module, placement: Placement) -> None:
    if placement.context:
        divide_tokens(model, placement.context)


def _shard(model: nn.Module, placement: Placement) -> None:
    if placement.shard_options:
        shard(model, **placement.shard_options)


# Sharding comes last, since FSDP fixes the parameters and its hooks must stay outside what is compiled or recomputed.
_IN_ORDER: list[Callable[[nn.Module, Placement], None]] = [_set_storage, _recompute, _compile, _divide, _shard]


def apply_transforms(model: nn.Module, placement: Placement) -> None:
    for transform in _IN_ORDER:
        transform(model, placement)
