"""Applying FSDP2 to a stock model."""

from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from shardtrain.distributed.device import uses_pinned_memory
from shardtrain.distributed.world import join
from shardtrain.sharding.fsdp.policies import Policy, block_policy, own_parameters, select_units
from shardtrain.sharding.fsdp.streaming import CopyStream
from shardtrain.sharding.shards import local_bytes, trains
from shardtrain.utils.errors import ShardtrainError
from shardtrain.utils.log import format_bytes
from shardtrain.utils.torch_internals import keep_hidden_states_available, stock_class

Model = TypeVar("Model", bound=nn.Module)


def shard(
    model: Model,
    *,
    policy: Policy | None = None,
    strategy: str = "full",
    shard_group_size: int | None = None,
    compute_dtype: torch.dtype | None = None,
    shard_frozen: bool = True,
    cpu_offload: bool = False,
) -> Model:
    """Apply FSDP2 to `model` in place, and return it. `library.shard` describes the arguments.

    The caller answers for the ranks holding the same model, and for leaving its parameters alone afterwards.
    """
    require_unsharded(model)
    world = join()
    shards = world.dims(strategy, shard_group_size).shard
    mesh = world.mesh(shards)
    # Inputs are left alone: FSDP would also cast timesteps and rotary tables, which need their precision.
    precision = MixedPrecisionPolicy(compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    whole = {p for p in model.parameters() if not p.requires_grad and (not shard_frozen or p.ndim == 0)}
    for parameter in whole:
        if not parameter.is_meta:
            parameter.data = parameter.data.to(world.device, compute_dtype if parameter.is_floating_point() else None)
    offload = CPUOffloadPolicy(uses_pinned_memory(world.device)) if cpu_offload else OffloadPolicy()
    # A frozen model may never see the backward pass that would free its gathered weights.
    frees_after_forward = strategy in ("full", "hybrid") or not trains(model)
    stream = CopyStream(world.device) if cpu_offload and shards == 1 else None
    for _, unit in select_units(model, policy or block_policy()):
        if unit is model or any(p not in whole for p in unit.parameters()):
            # A second route to an inner unit's layers, such as a list of attention processors, would lead FSDP to them.
            taken = {p for p in unit.parameters() if isinstance(p, DTensor)}
            fully_shard(
                unit,
                mesh=mesh,
                mp_policy=precision,
                offload_policy=offload,
                reshard_after_forward=frees_after_forward,
                ignored_params=whole | taken,
            )
            keep_hidden_states_available(unit)
            if stream:
                stream.serve(unit)
    return model


def is_sharded(model: nn.Module) -> bool:
    return bool(fsdp_units(model))


def require_unsharded(model: nn.Module) -> None:
    if is_sharded(model):
        raise ShardtrainError(f"this {stock_class(model).__name__} is already sharded")


def fsdp_units(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def reshard(model: nn.Module) -> None:
    """Free any gathered weights. A forward pass with no backward can leave them in place of the shards."""
    for unit in fsdp_units(model):
        unit.reshard()


def describe(model: nn.Module) -> str:
    """Return a line on how the model is split, and what it costs this rank."""
    parameters = list(model.parameters())
    held = format_bytes(sum(map(local_bytes, parameters)))
    total = format_bytes(sum(parameter.nbytes for parameter in parameters))
    if not is_sharded(model):
        return f"whole, {total} a rank"
    sizes: dict[str, list[int]] = {}
    for unit, own in own_parameters(reversed(fsdp_units(model))):
        sizes.setdefault(stock_class(unit).__name__, []).append(sum(p.nbytes for p in own if isinstance(p, DTensor)))
    kinds = ", ".join(f"{len(units)} {name}" for name, units in sorted(sizes.items()))
    count, largest = sum(map(len, sizes.values())), max(map(max, sizes.values()))
    return f"{held} a rank of {total}, in {count} unit{'s' * (count > 1)} of at most {format_bytes(largest)} ({kinds})"
