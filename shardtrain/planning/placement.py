"""Each model's placement under a layout, alike for a run and for its plan."""

from torch import nn

from shardtrain.config.schema import TrainConfig
from shardtrain.distributed.context_group import ContextGroup
from shardtrain.families.base.family import Family
from shardtrain.methods.method import Method
from shardtrain.methods.roles import original
from shardtrain.planning.layout import Layout
from shardtrain.sharding.fsdp.policies import Policy, block_policy, size_policy
from shardtrain.sharding.shards import trains
from shardtrain.sharding.transforms import Placement


def uses_fsdp(config: TrainConfig, layout: Layout) -> bool:
    """Say whether anything is sharded or offloaded. Other runs do not pay for FSDP."""
    return layout.strategy != "none" or config.cpu_offload


def graph_obstacle(method: Method, config: TrainConfig, layout: Layout, *, on_host: bool) -> str | None:
    """Return what rules out CUDA graphs before any is tried, if anything does."""
    obstacles = [
        (on_host, "there is no GPU"),
        (method.overridden("loss"), f"--method {method.name} has a `loss` of its own"),
        (uses_fsdp(config, layout), "they need --sharding_strategy none, and no --cpu_offload"),
        (layout.context > 1, "they do not work with context parallelism"),
    ]
    return next((reason for applies, reason in obstacles if applies), None)


def wrap_policy(config: TrainConfig) -> Policy:
    if config.wrap_policy == "classes":
        # Not `class_policy`: a class need only be in one of the run's models, which start-up has checked.
        return lambda module: type(module).__name__ in config.wrap_classes
    if config.wrap_policy == "size":
        return size_policy(config.wrap_min_params) if config.wrap_min_params else size_policy()
    return block_policy(config.wrap_min_params)


def placement_of(
    name: str,
    model: nn.Module,
    family: Family,
    config: TrainConfig,
    layout: Layout,
    context: ContextGroup | None = None,
) -> Placement:
    is_denoiser = name not in (*family.encoder_models, *family.sampling_models)
    is_trained = trains(model)
    is_wrapped = is_trained or (layout.shard_frozen and name not in family.unsharded_models)
    shard_options = {
        "policy": wrap_policy(config),
        "strategy": layout.strategy,
        "shard_group_size": layout.shard_group_size,
        "compute_dtype": family.dtype if is_trained else None,
        "shard_frozen": layout.shard_frozen,
        "cpu_offload": config.cpu_offload,
    }
    return Placement(
        frozen_dtype=family.storage_dtype(original(name)),
        # Gradients flow through the denoiser even when it is frozen.
        recompute=layout.recompute if is_trained or name == family.denoiser else "off",
        recompute_blocks=layout.recompute_blocks,
        compile=config.compile and is_denoiser,
        padding_mask=family.padding_mask if is_denoiser else None,
        context=context if is_denoiser else None,
        shard_options=shard_options if is_wrapped and uses_fsdp(config, layout) else {},
    )
