"""Applying a layout and the run's settings to a meta model, alike for a run and for its plan."""

from typing import Any

from torch import nn

from shardtrain.config.schema import TrainConfig
from shardtrain.families.family import Family
from shardtrain.planning.layout import Layout
from shardtrain.sharding.activations import checkpoint_activations
from shardtrain.sharding.compiling import compile_blocks
from shardtrain.sharding.loading import set_storage_dtypes
from shardtrain.sharding.policies import Policy, block_policy, size_policy
from shardtrain.sharding.wrap import shard


def trains(model: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())


def uses_fsdp(config: TrainConfig, layout: Layout) -> bool:
    """What is neither sharded nor offloaded does not pay for FSDP."""
    return layout.strategy != "none" or config.cpu_offload


def is_wrapped(name: str, model: nn.Module, config: TrainConfig, layout: Layout) -> bool:
    # A VAE is small, and a pipeline would need it whole on every rank anyway.
    return uses_fsdp(config, layout) and (trains(model) or (layout.shard_frozen and name != "vae"))


def wrap_policy(config: TrainConfig) -> Policy:
    if config.wrap_policy == "classes":
        # Not `class_policy`: a class need only be in one of the run's models, which start-up has checked.
        return lambda module: type(module).__name__ in config.wrap_classes
    if config.wrap_policy == "size":
        return size_policy(config.wrap_min_params) if config.wrap_min_params else size_policy()
    return block_policy(config.wrap_min_params)


def set_modes(name: str, model: Any, family: Family, recompute: str) -> None:
    """Set the dtypes, the mode and the activation checkpointing."""
    is_trained = trains(model)
    set_storage_dtypes(model, frozen=family.storage_dtype(name))
    model.train(is_trained)
    # Gradients flow through the denoiser even when it is frozen.
    if is_trained or name == family.denoiser:
        checkpoint_activations(model, recompute)


def lay_out(name: str, model: Any, family: Family, layout: Layout) -> None:
    set_modes(name, model, family, layout.recompute)
    if family.config.compile and name not in family.encoders:
        compile_blocks(model)
    if is_wrapped(name, model, family.config, layout):
        shard(
            model,
            policy=wrap_policy(family.config),
            strategy=layout.strategy,
            shard_group_size=layout.shard_group_size,
            compute_dtype=family.dtype if trains(model) else None,
            shard_frozen=layout.shard_frozen,
            cpu_offload=family.config.cpu_offload,
        )
