"""The transforms that a model goes through on the meta device, before it gets its weights."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shardtrain.distributed.context_group import ContextGroup
from shardtrain.sharding.attention import route_attention
from shardtrain.sharding.attention_kernels import Attend
from shardtrain.sharding.context.parallel import divide_tokens
from shardtrain.sharding.fsdp.policies import innermost_blocks
from shardtrain.sharding.fsdp.wrap import shard
from shardtrain.sharding.recompute import checkpoint_activations
from shardtrain.sharding.shards import trains
from shardtrain.sharding.weights.loading import set_storage_dtypes
from shardtrain.utils.torch_internals import allow_recompiles, keep_sizes_apart

# A UNet's blocks come in many widths, and each is compiled on its own. Past the limit a block runs uncompiled.
_RECOMPILES = 256


@dataclass(frozen=True)
class Placement:
    """The settings of the transforms for one model."""

    frozen_dtype: torch.dtype
    recompute: str = "off"
    # How many blocks are recomputed, if not all.
    recompute_blocks: int | None = None
    compile: bool = False
    # Whether the model will see inputs of several sizes.
    varying_shapes: bool = False
    # See `route_attention`.
    attention_kernel: Attend | None = None
    padding_mask: str | None = None
    # The ranks among which the model's tokens are divided, if they are.
    context: ContextGroup | None = None
    # The arguments of `shard`. A model with none stays whole.
    shard_options: dict[str, Any] = field(default_factory=dict)


def apply_transforms(model: nn.Module, placement: Placement) -> None:
    set_storage_dtypes(model, frozen=placement.frozen_dtype)
    model.train(trains(model))
    checkpoint_activations(model, placement.recompute, placement.recompute_blocks)
    if placement.compile:
        compile_blocks(model, dynamic=placement.varying_shapes)
    if placement.context:
        divide_tokens(model, placement.context)
    # A rank of a context group sees only its own part of the mask.
    route_attention(model, placement.attention_kernel, None if placement.context else placement.padding_mask)
    # Last, since FSDP fixes the parameters, and its hooks must stay outside what is compiled or recomputed.
    if placement.shard_options:
        shard(model, **placement.shard_options)


def compile_blocks(model: nn.Module, *, dynamic: bool = False) -> None:
    """Compile block by block and in place, so that alike blocks share code and FSDP's hooks stay outside it.

    With `dynamic`, one compilation serves inputs of any size. Otherwise that takes one more for each size that changes.
    Classes and state-dict keys stay as they are.
    """
    allow_recompiles(_RECOMPILES)
    keep_sizes_apart()
    for block in innermost_blocks(model):
        block.compile(dynamic=dynamic or None)
