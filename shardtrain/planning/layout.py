"""A layout, and applying it to a meta model."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from shardtrain.config.schema import TrainConfig
from shardtrain.families.family import Family
from shardtrain.sharding.activations import checkpoint_activations
from shardtrain.sharding.loading import set_storage_dtypes
from shardtrain.sharding.policies import Policy, block_policy, size_policy
from shardtrain.sharding.wrap import shard


@dataclass(frozen=True)
class Layout:
    strategy: str
    shard_frozen: bool
    validation_mode: str
    shard_group_size: int | None = None

    def flags(self) -> str:
        group = f" --shard_group_size {self.shard_group_size}" if self.shard_group_size else ""
        return (
            f"--sharding_strategy {self.strategy}{group} --shard_frozen {'on' if self.shard_frozen else 'off'} "
            f"--validation_mode {self.validation_mode}"
        )


def trains(model: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())


def wrap_policy(config: TrainConfig) -> Policy:
    if config.wrap_policy == "classes":
        # Not `class_policy`: a class need only be in one of the run's models, which start-up has checked.
        return lambda module: type(module).__name__ in config.wrap_classes
    if config.wrap_policy == "size":
        return size_policy(config.wrap_min_params) if config.wrap_min_params else size_policy()
    return block_policy(config.wrap_min_params)


def lay_out(name: str, model: Any, family: Family, layout: Layout) -> None:
    """Set dtypes and mode, then checkpoint activations, then shard."""
    config, is_trained = family.config, trains(model)
    set_storage_dtypes(model, frozen=family.storage_dtype(name))
    model.train(is_trained)
    # Gradients flow through the denoiser even when it is frozen.
    if config.gradient_checkpointing and (is_trained or name == family.denoiser):
        checkpoint_activations(model)
    # A VAE is small, and is called through `encode` and `decode`, which FSDP does not see.
    if is_trained or (layout.shard_frozen and name != "vae"):
        shard(
            model,
            policy=wrap_policy(config),
            strategy=layout.strategy,
            shard_group_size=layout.shard_group_size,
            compute_dtype=family.dtype if is_trained else None,
            shard_frozen=layout.shard_frozen,
        )
