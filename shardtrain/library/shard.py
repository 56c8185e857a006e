"""Sharding models for users' own loops, which unlike the trainer may hand over anything."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from shardtrain.distributed.device import avoid_cudnn_attention
from shardtrain.distributed.world import join
from shardtrain.library.agreement import adopt_rank0_values, require_same_inputs, require_same_model
from shardtrain.library.guards import guard
from shardtrain.sharding.context.parallel import divide_tokens
from shardtrain.sharding.context.plans import check_context_size
from shardtrain.sharding.fsdp import wrap
from shardtrain.sharding.fsdp.policies import Policy
from shardtrain.sharding.fsdp.wrap import Model
from shardtrain.sharding.unwrapping import is_diffusers_model
from shardtrain.sharding.weights.blueprint import pretrained_blueprint
from shardtrain.sharding.weights.loading import materialize, set_storage_dtypes
from shardtrain.sharding.weights.new_adapters import add_lora
from shardtrain.utils.errors import ShardtrainError, did_you_mean, first_few
from shardtrain.utils.model_location import ModelLocation
from shardtrain.utils.torch_internals import unwrapped

if TYPE_CHECKING:
    from peft import LoraConfig


def shard(
    model: Model,
    *,
    policy: Policy | None = None,
    strategy: str = "full",
    shard_group_size: int | None = None,
    compute_dtype: torch.dtype | None = None,
    shard_frozen: bool = True,
    cpu_offload: bool = False,
    context_parallel_size: int = 1,
) -> Model:
    """Shard `model` in place, and return it. Every rank calls this, and gets rank 0's weights and buffers.

    Add adapters and layers first. Build the optimizer afterwards: the parameters are replaced.

    Args:
        policy: chooses the FSDP units; `block_policy()` by default.
        strategy: `full` frees a unit's gathered weights after its forward pass, `grad_op` keeps them for the
            backward pass, `hybrid` is `full` within groups of ranks, and `none` keeps a copy on every rank.
        shard_group_size: the ranks in a `hybrid` group; by default those of one node.
        compute_dtype: the dtype of the forward and backward passes, which inputs must have too. Weights are
            stored in the dtype that they have, and gradients are reduced in fp32.
        shard_frozen: whether to shard the parameters that do not require a gradient.
        cpu_offload: keep the shards and their gradients, and so the optimizer, in host memory.
        context_parallel_size: the neighbouring ranks that divide each sample's tokens among them. They must pass
            the same inputs, and take the same loss.
    """
    world = join()
    options: dict[str, Any] = {
        "strategy": strategy,
        "shard_group_size": shard_group_size,
        "compute_dtype": compute_dtype,
        "shard_frozen": shard_frozen,
        "cpu_offload": cpu_offload,
    }
    with world.channel.together():
        _require_shardable(model)
        if context_parallel_size != 1:
            stock: Any = unwrapped(model)
            config = stock.config if is_diffusers_model(model) else {}
            check_context_size(context_parallel_size, type(stock).__name__, config, world.size, "context_parallel_size")
    require_same_model(model, options | {"context_parallel_size": context_parallel_size}, world)
    originals = list(model.parameters())
    for parameter in originals:
        if not parameter.is_contiguous():
            parameter.data = parameter.data.contiguous()  # FSDP refuses other layouts, such as channels last.
    adopt_rank0_values([*originals, *model.buffers()], world)
    avoid_cudnn_attention()
    if context_parallel_size != 1:
        require_same_inputs(unwrapped(model), context_parallel_size, world)
        divide_tokens(unwrapped(model), world.context_group(context_parallel_size))
    wrap.shard(model, policy=policy, **options)
    guard(model, originals)
    return model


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
    adapter: "LoraConfig | None" = None,
    **shard_options: Any,
) -> Model:
    """Do what `shard(model_class.from_pretrained(...))` does, without any rank ever holding the whole model.

    Every rank calls this. The model is in eval mode, as `from_pretrained` leaves it.

    Args:
        dtype: how the weights are stored. Frozen layers that `from_pretrained` keeps in fp32 stay so.
        trainable: whether the pretrained weights train, if there is no adapter.
        adapter: a new LoRA, which trains in fp32 on the frozen model. It is drawn from rank 0's global generator.
        shard_options: the arguments of `shard`.
    """
    world = join()
    location = ModelLocation(os.fspath(name_or_path), subfolder, revision, variant, cache_dir)
    if not world.channel.broadcast(location.is_local):
        world.node_by_node(location.weight_files)
    seed = world.channel.broadcast(int(torch.randint(2**62, (), device="cpu"))) if adapter is not None else 0
    known = list(inspect.signature(shard).parameters)[1:]
    # FSDP casts only what it gathers.
    frozen_dtype = dtype if shard_options.get("shard_frozen", True) else shard_options.get("compute_dtype") or dtype
    with world.channel.together():
        for name in shard_options.keys() - known:
            hint = did_you_mean(name.removeprefix("torch_"), [*known, "dtype", "adapter"])
            raise ShardtrainError(f'load_sharded has no argument "{name}"{hint}')
        if isinstance(dtype, str):
            raise ShardtrainError(f'load_sharded cannot take dtype="{dtype}": pass a dtype, such as torch.bfloat16')
        with _default_dtype(dtype):
            blueprint, built_in = pretrained_blueprint(model_class, location), torch.get_default_dtype()
        model = blueprint.model
        if variant and not location.has_variant():
            raise ShardtrainError(f'{location}: has no weights of the variant "{variant}"')
        # transformers respects a dtype that the constructor chose, and diffusers does not.
        chosen = {id(tensor) for tensor in model.state_dict(keep_vars=True).values() if tensor.dtype != built_in}
        if not trainable or adapter is not None:
            model.requires_grad_(False)
        if adapter is not None:
            add_lora(blueprint, adapter, seed)
        set_storage_dtypes(
            model,
            frozen=frozen_dtype,
            trainable=dtype if adapter is None else torch.float32,
            fixed=() if is_diffusers_model(model) else chosen,
        )
    shard(model, **shard_options)
    with world.channel.together():
        materialize(blueprint, world.device, cpu_offload=shard_options.get("cpu_offload", False))
    return model


def _require_shardable(model: nn.Module) -> None:
    wrap.require_unsharded(model)
    if any(isinstance(module, DistributedDataParallel | FullyShardedDataParallel) for module in model.modules()):
        raise ShardtrainError(
            "this model is already wrapped by DDP or FSDP1: shard the plain model, and do not pass it to "
            "`accelerator.prepare`"
        )
    if scalars := [name for name, p in model.named_parameters() if p.requires_grad and p.ndim == 0]:
        raise ShardtrainError(
            f"{type(model).__name__}: FSDP cannot train a scalar parameter, such as {first_few(scalars, 3)}: "
            "freeze it, or give it the shape [1]"
        )


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Set the default dtype, as `from_pretrained` does for a constructor. The tables that it computes follow it."""
    before = torch.get_default_dtype()
    if dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
